// The list of jobs.

import { get } from "../api.js";
import { h } from "../dom.js";
import { call, when } from "../format.js";
import {
  card, choices, clearFilters, empty, filters, heading, href, link, nameFilter, notes, progress, reload,
  searchBox, searchedAt, searching, table, taskName,
} from "../parts.js";
import { cursorPager } from "../trail.js";
import { awaited, ranFor, stateBadge, stoppedBy } from "./jobs.js";

const PAGE = 100;
const STATES = {
  All: "",
  Running: "STARTED,UNKNOWN",
  Queued: "PENDING,RECEIVED,RETRY",
  Delayed: "DELAYED",
  Suspended: "WAITING",
  Succeeded: "SUCCESS",
  Failed: "FAILURE,REJECTED",
  Revoked: "REVOKED",
};
const REST = 3; // a list is kept for this many times as long as it took to find
const LONG_SEARCH = 5000;

export const tasks = {
  async load(query, last) {
    if (!last || last.timed_out) return searchOn(query, last);
    if (Date.now() < last.keptUntil) return last;
    // A refresh leaves the old list on the screen, unless it takes long.
    let found = await searchOn(query);
    while (found.timed_out && Date.now() - found.began < LONG_SEARCH && last.keptUntil) found = await searchOn(query, found);
    return found;
  },
  isPartial: (found) => found.timed_out,
  draw(found, { before = "", ...asked }, status) {
    return [
      heading("Tasks", choices(STATES, chosenState(asked.state), (state) => href("tasks", { ...asked, state }))),
      controls(asked, found.tasks, status.queues.map(({ name }) => name)),
      card(null, [
        searchStatus(found),
        found.notes.length > 0 && h("div.caveats", notes(found.notes)),
        rows(found, before, asked, status.now),
        found.jobs.some((job) => !job.recorded) && notes([FROM_EVENTS]),
        cursorPager(before, !found.timed_out && found.next, (cursor) => href("tasks", { ...asked, before: cursor }),
          { first: "Newest", back: "Newer", forth: "Older" }),
      ]),
    ];
  },
};

/** The server searches for a moment at a time, and says where to go on from. */
async function searchOn(query, sofar) {
  const { began = Date.now(), jobs = [], notes = [], next } = sofar ?? {};
  const found = await get("jobs", { ...query, limit: PAGE - jobs.length, ...(next && { before: next }) });
  const took = Date.now() - began;
  return {
    ...found,
    jobs: [...jobs, ...found.jobs],
    notes: [...new Set([...notes, ...found.notes])],
    began,
    keptUntil: sofar && took > LONG_SEARCH ? Infinity : began + REST * took,
  };
}

const FROM_EVENTS = "* Known from events that this dashboard has heard, and not from history. Long arguments are cut there.";

/** A link from elsewhere may name one state of a group. */
const chosenState = (state = "") =>
  Object.values(STATES).find((group) => group.split(",").includes(state.toUpperCase())) ?? state;

function controls(asked, taskNames, queueNames) {
  const set = (name) => (value) => location.replace(href("tasks", { ...asked, [name]: value }));
  const time = (label, name, placeholder) => h("label.time", label, h("input", {
    value: asked[name],
    placeholder,
    title: "When the job was enqueued: a time ago such as 2h, a time of day such as 09:30, or a date and time",
    onchange: ({ target }) => set(name)(absolute(target.value.trim())),
  }));
  return filters(
    searchBox(asked.q ?? "", set("q"), "Search ids, names, arguments, errors"),
    nameFilter("Task", taskNames, asked.task, set("task")),
    nameFilter("Queue", queueNames, asked.queue, set("queue")),
    time("Since", "since", "2h, or 09:30"),
    time("Until", "until", "now"),
    Object.values(asked).some(Boolean) && clearFilters("tasks"));
}

/** The page shows times in the reader's zone, so a time without one is read in that zone too. */
function absolute(text) {
  const [, day, hour, rest] = text.match(/^(?:(\d{4}-\d\d-\d\d)[ T]*)?(?:(\d\d?)(:\d\d(?::\d\d)?))?$/i) ?? [];
  if (!day && !hour) return text;
  const two = (number) => String(number).padStart(2, "0");
  const dayOf = (date) => `${date.getFullYear()}-${two(date.getMonth() + 1)}-${two(date.getDate())}`;
  const time = hour ? two(hour) + rest : "00:00";
  const date = new Date(`${day ?? dayOf(new Date())}T${time}`);
  if (Number.isNaN(date.getTime())) return text;
  if (!day && date > new Date()) date.setDate(date.getDate() - 1);
  const east = -date.getTimezoneOffset();
  const zone = `${east < 0 ? "-" : "+"}${two(Math.floor(Math.abs(east) / 60))}:${two(Math.abs(east) % 60)}`;
  return `${day ?? dayOf(date)} ${time}${zone}`;
}

function searchStatus(found) {
  if (found.timed_out) return searching(found.searched_to && `It has looked back to ${when(found.searched_to)}.`);
  const again = () => { found.keptUntil = 0; reload(); };
  return found.keptUntil === Infinity && searchedAt(found.began / 1000, again);
}

function rows(found, before, asked, now) {
  const state = (job) => [stateBadge(job, now), !job.recorded && h("span.muted", { title: FROM_EVENTS }, " *")];
  return table(found.jobs, [
    ["Enqueued", (job) => when(job.sent ?? job.timestamp), "muted.optional"],
    ["Task", (job) => [
      link(taskName(job.name ?? job.uuid), "task", { id: job.uuid }),
      h("div.on-phone", state(job), " ", h("small", when(job.sent ?? job.timestamp))),
    ]],
    ["State", state, "optional"],
    ["Arguments and outcome", (job) => [h("div", call(job)), h("div.muted", outcome(job))], "wide.code.lines"],
    ["Queue", (job) => job.queue, "muted.optional"],
    ["Worker", (job) => job.hostname, "muted.optional.worker-name"],
    ["Ran for", (job) => ranFor(job, now), "number.optional"],
  ], !found.timed_out && nothing(before, asked), (job) => job.uuid);
}

function nothing(before, asked) {
  if (before) return empty("No older task", "The list ends with the page before this one.");
  if (!Object.values(asked).some(Boolean)) return empty("No task yet", "Enqueue one, and it appears here.");
  const id = asked.q?.trim();
  return empty("No task matches",
    id && !/\s/.test(id) && ["If this is an id, ", link("look it up", "task", { id }), "."]);
}

function outcome(job) {
  if (job.state === "SUCCESS") return job.result === "None" ? null : job.result;
  if (job.state === "UNKNOWN") return "No worker holds it";
  if (job.state === "STARTED" && job.progress) return progress(job.progress);
  if (job.state === "WAITING") return job.waiting_for.map(awaited).join(", ");
  return stoppedBy(job) ?? (job.exception && h("span.bad", job.exception));
}
