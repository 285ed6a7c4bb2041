// Keeps a page up to date by fetching it again, and wires the buttons that change jobs.
"use strict";

const PAUSE_MS = 2000;
// A page that is slow to make is fetched less often, which bounds its load on the server.
const PAUSE_PER_COST = 10;
const TIMEOUT_MS = 30000;
// An answer that takes this much longer than the last one is overdue, and the page then says how old it is.
const PATIENCE_MS = 3000;
const LIVE = "#live, .task-details-card";

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function request(path, method = "GET") {
  const reply = await fetch(path, { method, signal: AbortSignal.timeout(TIMEOUT_MS) })
    .catch(() => Promise.reject(new Error("The server does not answer.")));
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

// Updates the rows in their places, and adds none. A row that has left the list stays as it is.
function morphHeldRows(body, fresh) {
  const rows = new Map([...fresh.rows].map((row) => [row.dataset.job, row]));
  for (const row of [...body.rows]) {
    if (rows.has(row.dataset.job)) morph(row, rows.get(row.dataset.job));
    else row.dataset.left = "";
  }
}

// A job may have left the list only because others came before it, so the server says which have ended.
async function strikeOutEnded(live) {
  const rows = [...live.querySelectorAll("tr[data-left]:not(.vq-gone)")];
  if (!rows.length) return;
  const { ended } = JSON.parse(await request(`/api/vramq/ended/${rows.map((row) => row.dataset.job)}`));
  for (const row of rows.filter((row) => ended.includes(Number(row.dataset.job)))) {
    row.classList.add("vq-gone");
    row.querySelector("button")?.setAttribute("aria-disabled", "true");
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

// Returns whether the page is now up to date. It is fetched during a pause too, to notice an outage.
async function refreshPage(live) {
  const page = await request(location.pathname + location.search);
  const fresh = new DOMParser().parseFromString(page, "text/html").querySelector(LIVE);
  if (!fresh || hasSelectionIn(live)) return false;
  const row = aimedRow();
  const log = document.querySelector("#log-box:is(:hover, :focus-within)");
  keepInPlace(row || log, live, () => morph(live, fresh, row));
  await strikeOutEnded(live);
  return true;
}

// Flower draws the table of /tasks anew each time, so it is left alone while someone aims at a row.
async function refreshTasks(table) {
  await request("/healthcheck");
  if (aimedRow() || hasSelectionIn(table)) return false;
  return new Promise((resolve, reject) => {
    // Flower's script would open a dialog at each failed request.
    $.fn.dataTable.ext.errMode = () => reject(new Error("The table cannot be read."));
    $(table).DataTable().ajax.reload(() => resolve(true), false);
    setTimeout(resolve, TIMEOUT_MS, false);
  });
}

function whyPaused(part) {
  if (hasSelectionIn(part)) return "Updates are paused while text is selected.";
  const row = aimedRow();
  return row && (row.dataset.job || row.closest("#tasks-table")) ? "The rows hold still while you are on them." : "";
}

let updatedAt = Date.now();
let trouble = "";

function showNotices(part) {
  const seconds = Math.round((Date.now() - updatedAt) / 1000);
  const age = `This page is ${seconds < 120 ? `${seconds} s` : `${Math.round(seconds / 60)} min`} old.`;
  notify("trouble", trouble && `${age} ${trouble}`);
  notify("paused", whyPaused(part) + (hasSelectionIn(part) && !trouble ? ` ${age}` : ""));
}

async function update(part, refresh, usualMs = 0) {
  const overdue = setTimeout(() => (trouble ||= "The server is slow to answer."), usualMs + PATIENCE_MS);
  try {
    if (await refresh(part)) updatedAt = Date.now();
    trouble = "";
  } catch (error) {
    trouble = error.message;
  }
  clearTimeout(overdue);
  showNotices(part);
}

async function keepUpdating(part, refresh, pauseMs) {
  for (const event of ["selectionchange", "pointerover", "pointerout", "focusin", "focusout"]) {
    document.addEventListener(event, () => setTimeout(showNotices, 0, part));
  }
  setInterval(showNotices, 1000, part);
  for (;;) {
    await sleep(pauseMs);
    const started = performance.now();
    if (!document.hidden) await update(part, refresh, pauseMs / PAUSE_PER_COST);
    // After an outage the page recovers soon, however long it waited for its answer.
    const costMs = trouble ? 0 : performance.now() - started;
    pauseMs = Math.min(TIMEOUT_MS, Math.max(PAUSE_MS, PAUSE_PER_COST * costMs));
  }
}

async function press(button, live) {
  if (!button || button.ariaDisabled) return;
  // The page may change while the question is open.
  const { post, confirm: question, dependents } = button.dataset;
  try {
    const more = dependents ? JSON.parse(await request(`/api/vramq/dependents?${dependents}`)).message : "";
    if (!confirm(`${question} ${more}`.trim())) return;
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

const tabs = new BroadcastChannel("vramq");

// Only XMLHttpRequest can give the browser another login in place of the one that it remembers.
function logOut() {
  const asking = new XMLHttpRequest();
  asking.open("POST", "/logout", true, "nobody", "");
  asking.onloadend = () => {
    if (asking.status !== 200) return alert("That failed, so you are still logged in. Close the browser to log out.");
    tabs.postMessage("logged out");
    location.replace("/logout");
  };
  asking.send();
}

{
  document.getElementById("log-out")?.addEventListener("click", logOut);
  tabs.onmessage = () => location.replace("/logout");
  // A page that Back brings out of memory has what was typed into its form, and may outlast its login.
  addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
  const wasKnown = tellZone();
  const live = document.querySelector(LIVE);
  const tasks = document.getElementById("tasks-table");
  if (live) {
    document.addEventListener("click", ({ target }) => press(target.closest("[data-post]"), live));
    keepUpdating(live, refreshPage, wasKnown ? PAUSE_MS : 0);
  } else if (tasks) {
    // Flower's script would convert the table's times to UTC.
    moment.fn.tz = function () { return this.local(); };
    $.fn.dataTable.ext.errMode = "none";
    keepUpdating(tasks, refreshTasks, PAUSE_MS);
  }
}
