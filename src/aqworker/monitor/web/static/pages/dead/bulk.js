// Replaying or discarding letters. The action lasts as long as its request, and is safe to send
// again, so the tab notes it down and takes it up after a reload.

import { h } from "../../dom.js";
import { count, plural } from "../../format.js";
import { follow } from "../../live.js";
import { button, cutNote, dismiss, form, redraw, scrollToTop, table, taskName } from "../../parts.js";
import { scanAgain, stopScan } from "./scan.js";

const NOTE = `aqworker-dead-letters:${location.pathname}`;
const UNLOAD_TIME = 10_000;
const VERBS = {
  replay: { verb: "Replay", doing: "Replaying", past: "Replayed", tone: "primary", effect: "Each runs again as a new job." },
  discard: { verb: "Discard", doing: "Discarding", past: "Discarded", tone: "danger", effect: "This cannot be undone." },
};

/** `{kind, body, total, done, refused, refusals, state, error}`, or null. */
let action = JSON.parse(sessionStorage.getItem(NOTE));
let request = null;
let isLeaving = false;

export const letters = (number) => plural(number, "dead letter");
export const isActing = () => action?.state === "running";

/**
 * The two buttons for `total` letters, which `body` names. `about` describes them in the question.
 * Without a body the buttons are disabled.
 */
export function actionButtons({ total, body, about, label = "", kinds = Object.keys(VERBS), onstart }) {
  return kinds.map((kind) => {
    const { verb, tone, effect } = VERBS[kind];
    const submit = () => {
      if (isActing()) return;
      action = { kind, body, total, done: 0 };
      run();
      onstart?.();
      scrollToTop();
    };
    const detail = [about && [about, h("br")], effect, body?.matching && " Letters that have arrived since the count are left alone."];
    const onclick = () => form(`${verb} ${letters(total)}?`, { detail, verb, tone, submit });
    const title = isActing() ? "Another action is under way" : !body && "The letters have not all been counted yet";
    return h(kind === "discard" ? "button.danger" : "button", { type: "button", onclick, title, disabled: Boolean(title) }, verb, label);
  });
}

function update(changes) {
  action = changes && { ...action, ...changes };
  if (isActing()) sessionStorage.setItem(NOTE, JSON.stringify(action));
  else sessionStorage.removeItem(NOTE);
  redraw();
}

async function run() {
  const before = action.done;
  request = new AbortController();
  update({ state: "running", refused: 0, refusals: [], error: null });
  stopScan();
  const options = { method: "POST", body: JSON.stringify(action.body), signal: request.signal };
  const onreport = ({ done, refused, refusals }) => update({ done: before + done, refused, refusals });
  const ending = await follow(`dead/${action.kind}-many`, options, onreport).then(
    (report) => ({ state: report ? "ended" : "stopped" }),
    (error) => ({ state: "failed", error: error.message }),
  );
  // A reload fails the request, which must not erase the note.
  if (isLeaving) await new Promise((resolve) => setTimeout(resolve, UNLOAD_TIME));
  update(ending);
  scanAgain();
}

export function actionCard() {
  if (!action) return null;
  const { kind, total, done, refused, refusals, state, error } = action;
  const { doing, past } = VERBS[kind];
  const gone = total - done - refused;
  const [title, remark] = {
    running: [`${doing}: ${count(done)} of ${count(total)}`, "Closing this tab stops it."],
    stopped: [`Stopped after ${count(done)} of ${count(total)}`, "The batch that was under way is still finished."],
    failed: [`Interrupted after ${count(done)} of ${count(total)}`, error],
    ended: [`${past} ${letters(done)}`, gone > 0 && `${count(gone)} more had gone already.`],
  }[state];
  const tone = { running: "accent", stopped: "warn", failed: "bad", ended: refused ? "warn" : "good" }[state];
  return h("section.card.dead-action", { "data-key": "action", role: "status" },
    h("header",
      h("div", h(`h2.${tone}`, title), remark && h("small", remark)),
      state === "running" && h("progress", { value: done + refused || null, max: total }),
      h("div.tools",
        state === "running" && button("Stop", () => request.abort()),
        ["stopped", "failed"].includes(state) && button("Continue", () => isActing() || run()),
        state !== "running" && dismiss(() => update(null)))),
    refused > 0 && [
      h("p.note", `${letters(refused)} could not be replayed, and ${refused === 1 ? "stays" : "stay"} in the list:`),
      table(refusals, [
        ["Task", ({ task }) => taskName(task ?? "(unreadable)")],
        ["Key", ({ key }) => key, "code.optional"],
        ["Why", (refusal) => refusal.error, "wide.wrapped"],
      ]),
      cutNote(refusals.length, refused),
    ]);
}

addEventListener("beforeunload", () => { isLeaving = isActing(); });
if (action) run();
