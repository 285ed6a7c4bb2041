// Keeps a page up to date by fetching it again, and wires the buttons that change jobs.
"use strict";

const PAUSE_MS = 2000;
// A page that is slow to make is fetched less often, which bounds its load on the server.
const PAUSE_PER_COST = 10;
const TIMEOUT_MS = 30000;
const LIVE = "#live, .task-details-card";

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function request(path, method = "GET") {
  const reply = await fetch(path, { method, signal: AbortSignal.timeout(TIMEOUT_MS) })
    .catch(() => Promise.reject(new Error("Flower does not answer.")));
  const text = await reply.text();
  if (reply.ok) return text;
  const isPlain = (reply.headers.get("Content-Type") || "").startsWith("text/plain");
  throw new Error(isPlain ? text : `${reply.status} ${reply.statusText}`);
}

function notify(id, text) {
  const notice = document.getElementById(id);
  if (notice.textContent !== text) notice.textContent = text;
  notice.hidden = !text;
}

let pointed = null;
document.addEventListener("pointerover", (event) => {
  pointed = event.pointerType === "touch" ? null : event.target.closest("tbody tr");
});
document.documentElement.addEventListener("pointerleave", () => (pointed = null));

// Returns the row that the pointer or the keyboard is on.
function aimedRow() {
  return (pointed?.isConnected && pointed) || document.querySelector("tbody :focus-visible")?.closest("tr");
}

function hasSelectionIn(part) {
  const selection = getSelection();
  const isInLog = document.getElementById("log")?.contains(selection.anchorNode);
  return !selection.isCollapsed && !isInLog && selection.containsNode(part, true);
}

// Updates the rows in their places. A row that has left the list is struck out, and none is added.
function morphHeldRows(body, fresh) {
  const rows = new Map([...fresh.rows].map((row) => [row.dataset.job, row]));
  for (const row of [...body.rows]) {
    if (rows.has(row.dataset.job)) {
      morph(row, rows.get(row.dataset.job));
    } else {
      row.classList.add("vq-gone");
      row.querySelector("button")?.setAttribute("aria-disabled", "true");
    }
  }
}

// Changes only what differs, so that focus and scrolling stay where they are.
function morph(shown, fresh, heldRow) {
  if (shown.isEqualNode(fresh)) return;
  const alike = shown.nodeType === Node.ELEMENT_NODE && shown.nodeName === fresh.nodeName
    && shown.dataset.job === fresh.dataset.job;
  if (!alike) return shown.replaceWith(fresh);
  if ("ownUpdates" in shown.dataset) return;
  if (shown === heldRow?.parentNode && heldRow.dataset.job) return morphHeldRows(shown, fresh);
  for (const name of shown.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) shown.setAttribute(name, value);
  const [old, now] = [[...shown.childNodes], [...fresh.childNodes]];
  now.forEach((child, at) => (old[at] ? morph(old[at], child, heldRow) : shown.append(child)));
  old.slice(now.length).forEach((child) => child.remove());
}

// Makes a change, and keeps an element at its height on the screen while things above it come and go.
function keepInPlace(element, live, change) {
  const top = element?.getBoundingClientRect().top;
  live.style.top = "";
  change();
  if (!element?.isConnected) return;
  scrollBy({ top: element.getBoundingClientRect().top - top, behavior: "instant" });
  // At its top or bottom the page cannot scroll any further.
  live.style.top = `${top - element.getBoundingClientRect().top}px`;
}

async function refreshPage(live) {
  const page = await request(location.pathname + location.search);
  const fresh = new DOMParser().parseFromString(page, "text/html").querySelector(LIVE);
  if (!fresh || hasSelectionIn(live)) return;
  const row = aimedRow();
  const log = document.querySelector("#log-box:is(:hover, :focus-within)");
  keepInPlace(row || log, live, () => morph(live, fresh, row));
}

// Flower draws the table of /tasks anew each time, so it is left alone while someone aims at a row.
async function refreshTasks(table) {
  if (aimedRow()) return;
  await request("/healthcheck");
  $(table).DataTable().ajax.reload(null, false);
}

function whyPaused(part) {
  if (hasSelectionIn(part)) return "Updates are paused while text is selected.";
  const row = aimedRow();
  return row && (row.dataset.job || row.closest("#tasks-table")) ? "The rows hold still while you are on them." : "";
}

async function update(part, refresh) {
  try {
    if (!hasSelectionIn(part)) await refresh(part);
    notify("trouble", "");
  } catch (error) {
    notify("trouble", `This page is out of date. ${error.message}`);
  }
}

async function keepUpdating(part, refresh, pauseMs) {
  for (const event of ["selectionchange", "pointerover", "pointerout", "focusin", "focusout"]) {
    document.addEventListener(event, () => setTimeout(() => notify("paused", whyPaused(part))));
  }
  for (;;) {
    await sleep(pauseMs);
    const started = performance.now();
    if (!document.hidden) await update(part, refresh);
    pauseMs = Math.min(TIMEOUT_MS, Math.max(PAUSE_MS, PAUSE_PER_COST * (performance.now() - started)));
  }
}

async function press(button, live) {
  if (!button || button.ariaDisabled) return;
  // The page may change while the question is open.
  const { post, confirm: question } = button.dataset;
  if (!confirm(question)) return;
  try {
    const message = `${JSON.parse(await request(post, "POST")).message}.`;
    notify("done", message);
    setTimeout(() => document.getElementById("done").textContent === message && notify("done", ""), 5000);
  } catch (error) {
    alert(`That may not have worked. ${error.message}`);
  }
  await update(live, refreshPage);
}

// The server writes times in the zone that this cookie names.
function tellZone() {
  const cookie = `vramq_zone=${encodeURIComponent(Intl.DateTimeFormat().resolvedOptions().timeZone)}`;
  const wasKnown = document.cookie.split("; ").includes(cookie);
  document.cookie = `${cookie}; path=/; max-age=31536000; samesite=lax`;
  return wasKnown;
}

{
  const wasKnown = tellZone();
  const live = document.querySelector(LIVE);
  const tasks = document.getElementById("tasks-table");
  if (live) {
    live.addEventListener("click", ({ target }) => press(target.closest("[data-post]"), live));
    keepUpdating(live, refreshPage, wasKnown ? PAUSE_MS : 0);
  } else if (tasks) {
    // Flower's script would convert the table's times to UTC, and open a dialog at each failed request.
    moment.fn.tz = function () { return this.local(); };
    $.fn.dataTable.ext.errMode = () => notify("trouble", "This page is out of date.");
    keepUpdating(tasks, refreshTasks, PAUSE_MS);
  }
}
