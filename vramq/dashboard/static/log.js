// Follows a job's log. Lines are only added or redrawn in their places, so what is being read stays put.
"use strict";

const LOG_PAUSE_MS = 1000;
// While the end is followed, the oldest lines make way past this number. Otherwise no more are added.
const MOST_LINES = 20000;
// A log that has grown by more than this is taken up again at its end.
const LONGEST_BACKLOG = 1 << 20;
// Many windows in a row may hold nothing but earlier states of one progress bar.
const MOST_WINDOWS = 500;
// "Show earlier lines" reads back until it has this many rows, and then on to the start of a line.
const SCREENFUL = 30;
// It stops in the middle of a line that has more rows than this.
const MOST_EARLIER_ROWS = 1000;

class LogViewer {
  constructor(viewer) {
    this.path = viewer.dataset.lines;
    this.chosen = viewer.dataset.chosen;
    [this.note, this.box, this.lines, this.earlier, this.toEnd] =
      ["log-note", "log-box", "log", "log-earlier", "log-end"].map((id) => document.getElementById(id));
    this.forget();
    this.box.addEventListener("scroll", () => (this.toEnd.hidden = this.isAtEnd()));
    this.earlier.addEventListener("click", () => this.showEarlier());
    this.toEnd.addEventListener("click", () => {
      getSelection().removeAllRanges();
      this.box.scrollTop = this.box.scrollHeight;
      this.box.focus({ preventScroll: true });
    });
  }

  // Makes the next answer replace all that is shown.
  forget() {
    this.last = null;
  }

  say(text) {
    if (this.note.textContent !== text) this.note.textContent = text;
  }

  isAtEnd() {
    return this.box.scrollHeight - this.box.scrollTop - this.box.clientHeight < 8;
  }

  isFollowing() {
    const selection = getSelection();
    return this.isAtEnd() && (selection.isCollapsed || !this.lines.contains(selection.anchorNode));
  }

  async ask(query) {
    return JSON.parse(await request(`${this.path}?${new URLSearchParams(query)}`));
  }

  async run() {
    for (;;) {
      try {
        if (!document.hidden && await this.readOn()) continue;
      } catch (error) {
        this.say(`The log is out of date. ${error.message}`);
      }
      await sleep(LOG_PAUSE_MS);
    }
  }

  // Returns true if there is more to read at once.
  async readOn() {
    const { last } = this;
    const isHeld = last && !this.isFollowing();
    if (isHeld && (last.is_stored_end || this.lines.childElementCount > MOST_LINES)) return false;
    const isFresh = !last || last.is_stored_end;
    const found = await this.ask(isFresh ? { log: this.chosen } : { log: last.log, start: last.end, terminal: last.terminal });
    this.say(found.note);
    if (!found.lines) return false;
    const follows = isFresh || this.isFollowing();
    if (isFresh) this.begin(found);
    this.add(found);
    if (isFresh && !found.is_stored_end && (found.lines.length < 10 || found.is_mid_line)) this.showEarlier();
    if (!follows) {
      this.toEnd.hidden = this.isAtEnd();
      return false;
    }
    this.dropOldest();
    this.box.scrollTop = this.box.scrollHeight;
    const hasNewerAttempt = found.log !== this.chosen && found.log !== found.latest;
    if (hasNewerAttempt || found.size - found.end > LONGEST_BACKLOG) this.forget();
    return found.end < found.size;
  }

  begin(found) {
    this.lines.replaceChildren();
    this.screen = [];
    this.setStart(found.start);
  }

  setStart(offset) {
    this.start = offset;
    this.earlier.hidden = !offset;
  }

  // The lines of an answer take the places of the screen's rows, and the last of them are the new screen.
  add(found) {
    const isRestart = !found.continues && found.lines.length > 0;
    const rows = isRestart ? [] : this.screen;
    found.lines.forEach((line, at) => {
      const drawn = drawLine(line);
      if (!rows[at]) rows[at] = this.lines.appendChild(drawn);
      else if (rows[at].innerHTML !== drawn.innerHTML) redraw(rows[at], drawn);
      join(rows[at]);
    });
    if (found.continues) rows.splice(found.lines.length).forEach((row) => row.remove());
    this.screen = found.lines.length ? rows.slice(found.settled) : [];
    // If the lines up to this one are dropped, they can be fetched again from this offset back.
    if (found.settled) rows[found.lines.length - 1].dataset.end = found.end;
    this.box.hidden = !this.lines.childElementCount && !this.start;
    this.last = found;
  }

  dropOldest() {
    while (this.lines.childElementCount > MOST_LINES) {
      const lastDropped = this.lines.querySelector("[data-end]");
      if (!lastDropped || this.screen.includes(lastDropped)) return;
      while (lastDropped.isConnected) this.lines.firstChild.remove();
      this.setStart(Number(lastDropped.dataset.end));
    }
  }

  async showEarlier() {
    if (this.earlier.ariaBusy) return;
    const label = this.earlier.textContent;
    [this.earlier.ariaBusy, this.earlier.textContent] = ["true", "Loading…"];
    await this.readEarlier().catch((error) => this.say(error.message));
    [this.earlier.ariaBusy, this.earlier.textContent] = [null, label];
  }

  async readEarlier() {
    let added = 0;
    for (let tries = 0; tries < MOST_WINDOWS && this.start && this.last; tries++) {
      const end = this.start;
      const found = await this.ask({ log: this.last.log, end });
      this.say(found.note);
      if (!found.lines || end !== this.start) return;
      const fromBottom = this.box.scrollHeight - this.box.scrollTop;
      const drawn = found.lines.map(drawLine);
      if (drawn.length) drawn.at(-1).dataset.end = end;
      const first = this.lines.firstChild;
      for (const line of drawn.toReversed()) this.lines.prepend(line);
      [...drawn, first].filter(Boolean).forEach(join);
      if (!found.start && document.activeElement === this.earlier) this.box.focus({ preventScroll: true });
      this.setStart(found.start);
      this.box.scrollTop = this.box.scrollHeight - fromBottom;
      added += drawn.length;
      if (added >= (found.is_mid_line ? MOST_EARLIER_ROWS : SCREENFUL)) return;
    }
  }
}

function drawLine([pieces, wraps]) {
  const line = document.createElement("div");
  for (const [text, css] of pieces) {
    const piece = line.appendChild(document.createElement("span"));
    piece.textContent = text;
    if (css) piece.style.cssText = css;
  }
  if (!wraps) line.append("\n");
  return line;
}

function redraw(row, drawn) {
  // A row that has grown holds text from after its offset, which would be lost if it were dropped by that.
  if (drawn.textContent.startsWith(row.textContent.trimEnd())) delete row.dataset.end;
  row.replaceChildren(...drawn.childNodes);
}

// A browser copies a line break after each block, so the rows of one long line are inline.
function join(row) {
  const wraps = (each) => each && each.lastChild?.nodeType !== Node.TEXT_NODE;
  row.style.display = wraps(row) || wraps(row.previousSibling) ? "inline" : "";
}

{
  const viewer = document.getElementById("log-viewer");
  if (viewer) new LogViewer(viewer).run();
}
