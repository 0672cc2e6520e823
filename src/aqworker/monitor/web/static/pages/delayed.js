// The tasks that are not due yet.

import { get, post } from "../api.js";
import { h } from "../dom.js";
import { call, count, plural, relative, when } from "../format.js";
import {
  badge, button, card, clearFilters, empty, filters, form, heading, href, link, nameFilter, notes, reload,
  searchBox, searchedAt, searching, table, taskName,
} from "../parts.js";
import { cursorPager } from "../trail.js";

const PAGE = 100;

let isStale = false;

export const delayed = {
  every: 3,
  /** The server searches in slices. A search that took several is not repeated until asked for. */
  async load({ queue = "", q = "", after = "" }, before) {
    const isResumed = before && delayed.isPartial(before);
    if (before?.slices > 1 && !isResumed && !isStale) return before;
    const sofar = isResumed ? before : { tasks: [], looked_at: 0, slices: 0, next: after, at: Date.now() / 1000 };
    isStale = false;
    const slice = await get("delayed", { queue, q, after: sofar.next, limit: PAGE - sofar.tasks.length });
    const tasks = [...sofar.tasks, ...slice.tasks];
    return { ...slice, tasks, looked_at: sofar.looked_at + slice.looked_at, slices: sofar.slices + 1, at: sofar.at };
  },
  isPartial: ({ next, tasks }) => Boolean(next) && tasks.length < PAGE,
  draw(page, query, status) {
    const { queue = "", q = "", after = "" } = query;
    const go = (changes) => location.replace(href("delayed", { queue, q, ...changes }));
    const isPartial = delayed.isPartial(page);
    return [
      heading("Delayed tasks", h("span.muted", summary(page, query))),
      filters(
        searchBox(q, (q) => go({ q }), "Search ids, names, arguments, errors"),
        nameFilter("Queue", status.queues.map(({ name }) => name), queue, (queue) => go({ queue })),
        dueFrom(after, (after) => go({ after })),
        Boolean(queue || q || after) && clearFilters("delayed")),
      card(null, [
        isPartial ? searching(`It has read ${plural(page.looked_at, "task")}.`) : page.slices > 1 && searchedAt(page.at, again),
        page.notes.length > 0 && h("div.caveats", notes(page.notes)),
        h("div.delayed", taskTable(page.tasks, status, !isPartial && nothing(query))),
        cursorPager(after, !isPartial && page.next, (cursor) => href("delayed", { queue, q, after: cursor }),
          { first: "Soonest", back: "Sooner", forth: "Later" }),
      ]),
    ];
  },
};

function again() {
  isStale = true;
  reload();
}

function summary({ total, tasks, next }, { q, after }) {
  const isWhole = !next && !after;
  if (q) return `${count(tasks.length)} found${isWhole ? "" : " on this page"}${total == null ? "" : `, of ${count(total)}`}`;
  if (total == null) return `${plural(tasks.length, "task")} listed${isWhole ? "" : " on this page"}`;
  return plural(isWhole ? tasks.length : total, "task");
}

/** A cursor that is only a time starts the list there. */
function dueFrom(after, onchange) {
  const chosen = after.endsWith("_0_0") && new Date(parseFloat(after) * 1000);
  const local = chosen > 0 && new Date(chosen - chosen.getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
  const cursorOf = (date) => (date > 0 ? `${date / 1000}_0_0` : "");
  return h("label.due-from", "Due from", h("input", {
    type: "datetime-local", max: "2200-01-01T00:00", value: local || "",
    onchange: ({ target }) => onchange(cursorOf(new Date(target.value))),
  }));
}

const nothing = ({ q, after }) => (q || after
  ? empty("No delayed task matches", "A search finds tasks that have all its words. Hidden arguments are not searched.")
  : empty("No task is delayed", "Those with a countdown or an eta wait here, and so do retries."));

function revoke(task) {
  const detail = [h("code", task.uuid), h("br"), "It will not start."];
  const submit = async () => {
    const answer = await post("delayed/revoke", { id: task.uuid, token: task.token, due: task.due });
    task.revoked = true;
    return answer;
  };
  form(`Revoke ${task.name}?`, { detail, verb: "Revoke", tone: "danger", submit });
}

function reason({ held_back, attempt, revoked, revoked_until }) {
  if (revoked_until && !revoked) return h("span.warn", `revoked only until ${when(revoked_until)}`);
  return held_back ? "held back by a worker" : attempt > 1 ? `attempt ${attempt}` : "";
}

const taskTable = (tasks, status, whenEmpty) => table(tasks, [
  ["Due", (task) => when(task.due), "optional"],
  ["In", (task) => relative(Math.max(task.due, status.now), status.now).replace("in ", ""), "muted"],
  ["Task", (task) => link(taskName(task.name), "task", { id: task.uuid })],
  ["Arguments", (task) => h("span", { title: call(task) }, call(task)), "wide.code"],
  tasks.some(reason) && ["", reason, "muted.optional"],
  ["Queue", (task) => link(task.queue, "queue", { name: task.queue }), "optional"],
  ["", (task) => (task.revoked ? badge("revoked") : !status.read_only && button("Revoke", () => revoke(task))), "number"],
], whenEmpty, (task) => `${task.uuid} ${task.due}`);
