// Keeps #live up to date by fetching the page again, and wires the Cancel buttons.
"use strict";

const PAUSE_MS = 2000;
const TIMEOUT_MS = 20000;
const live = document.getElementById("live");
const trouble = document.getElementById("trouble");

// fetch refuses a relative path when the page's address holds the login.
async function request(path, method = "GET") {
  const reply = await fetch(location.origin + path, { method, signal: AbortSignal.timeout(TIMEOUT_MS) });
  const text = await reply.text();
  if (reply.ok) return text;
  const isPlain = (reply.headers.get("Content-Type") || "").startsWith("text/plain");
  throw new Error(isPlain ? text : `${reply.status} ${reply.statusText}`);
}

// Changes only what differs, so that focus and scrolling stay where they are.
function morph(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  const alike = shown.nodeType === Node.ELEMENT_NODE && shown.nodeName === fresh.nodeName
    && shown.dataset.job === fresh.dataset.job;
  if (!alike) return shown.replaceWith(fresh);
  for (const name of shown.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) shown.setAttribute(name, value);
  const [old, now] = [[...shown.childNodes], [...fresh.childNodes]];
  now.forEach((child, at) => (old[at] ? morph(old[at], child) : shown.append(child)));
  old.slice(now.length).forEach((child) => child.remove());
}

async function refresh() {
  try {
    const page = await request(location.pathname + location.search);
    morph(live, new DOMParser().parseFromString(page, "text/html").getElementById("live"));
    trouble.hidden = true;
  } catch (error) {
    const cause = error instanceof TypeError ? "Flower does not answer." : error.message;
    trouble.textContent = `This page is out of date. ${cause}`;
    trouble.hidden = false;
  }
}

async function keepRefreshing() {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
    // The page is not refreshed while text is selected, so that the text can be copied.
    if (!document.hidden && getSelection().isCollapsed) await refresh();
  }
}

live.addEventListener("click", async ({ target }) => {
  const job = target.dataset.cancel;
  if (!job || !confirm(`Cancel job ${job}?`)) return;
  try {
    await request(`/api/task/revoke/${job}`, "POST");
  } catch (error) {
    alert(`Job ${job} was not cancelled: ${error.message}`);
  }
  await refresh();
});

keepRefreshing();
