// One dead letter in full.

import { get } from "../../api.js";
import { h } from "../../dom.js";
import { when } from "../../format.js";
import { card, empty, facts, link, redraw, table } from "../../parts.js";

let fetched = null; // `{id, letter, error}`

export const forgetLetter = () => { fetched = null; };

/** A search brings small letters whole. Any other is fetched once. */
function open(id, listed) {
  if (fetched?.id === id) return fetched;
  const mine = fetched = { id, letter: listed };
  if (!listed?.is_whole) {
    get("dead/letter", { id, ...(listed && { queue: listed.queue }) })
      .then((letter) => { mine.letter = letter; }, (error) => { mine.error = error; })
      .then(redraw);
  }
  return mine;
}

export function letterCard(id, listed, toolsOf, close) {
  const { letter, error } = open(id, listed);
  if (!letter) return card("A dead letter", error ? empty("This letter cannot be shown", error.message) : empty("Looking for it…"), close);
  const { args, kwargs, enqueued, earlier = [], in_workflow } = letter.message ?? {};
  const value = (text) => text && !["[]", "{}"].includes(text) && h("code.dead-value", { tabindex: 0 }, text);
  const lacking = letter.is_whole ? "The message cannot be read." : error?.message ?? "Reading the large message…";
  return card(letter.task ?? "An unreadable message", [
    facts({
      Job: letter.message
        ? [link(h("code", letter.id), "task", { id: letter.id }), in_workflow && [" · ", link("Workflow", "workflow", { id: letter.id })]]
        : h("code", letter.id),
      Key: h("code", letter.key),
      Queue: link(letter.queue, "queue", { name: letter.queue }),
      Enqueued: enqueued && when(enqueued),
      Died: `${when(letter.died)}, on attempt ${letter.attempt} (${letter.reason})`,
      Arguments: letter.message ? value(args) : h("span.muted", lacking),
      Keywords: value(kwargs),
    }),
    h("pre", letter.traceback || letter.exception),
    table(earlier, [
      ["Earlier attempt", ({ attempt, left_out }) => `${attempt}${left_out ? ` (and ${left_out} not kept)` : ""}`],
      ["Ended", ({ at }) => when(at), "muted.optional"],
      ["Worker", ({ worker }) => worker, "optional"],
      ["Error", ({ type, message }) => `${type}: ${message}`, "wide.code.wrapped"],
    ], null),
  ], toolsOf(letter), close);
}
