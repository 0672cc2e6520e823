// What the overview and the pages of the queues share.

import { sparkline } from "../chart.js";
import { h } from "../dom.js";
import { count, duration } from "../format.js";
import { button, choices, confirmAndPost, empty, href, link, queueName, table } from "../parts.js";

const SPANS = { "2 min": "120", "10 min": "600", "1 hour": "3600" };

export const CAUSES = {
  pause: ["paused", "The queue is paused."],
  no_worker: ["no worker", "No running worker consumes the queue."],
  limit: ["Limit", "A Limit's rate or concurrency is used up, or a task has raised RateLimited."],
  rate_limit: ["rate_limit", "They wait for their turns under a worker's rate_limit."],
  order: ["key order", "An earlier job with the same ordered_by or debounce key has not ended."],
};

export const spans = (page, query) =>
  choices(SPANS, query.seconds ?? "120", (seconds) => href(page, { ...query, seconds }));

/** Whole seconds, as a count is up to two seconds old. */
export const age = (seconds) => (seconds != null && seconds < 60 ? `${Math.floor(seconds)} s` : duration(seconds));

export function oldest({ backlog, oldest_age, age_is_lower_bound }) {
  if (oldest_age == null) return "unknown";
  return backlog || oldest_age ? `${age_is_lower_bound ? "≥ " : ""}${age(oldest_age)}` : "–";
}

export const heldBack = ({ held_back }) => Object.values(held_back).reduce((sum, each) => sum + each, 0);

const causes = ({ held_back, backlog }) => h("span.causes", Object.entries(held_back).map(([cause, tasks]) =>
  h(`span.badge.${cause === "no_worker" ? "bad" : "warn"}`, { title: CAUSES[cause][1] },
    CAUSES[cause][0], tasks < backlog && ` ${count(tasks)}`)));

export function pauseButton({ name, paused }) {
  const verb = paused ? "Resume" : "Pause";
  const detail = !paused && "Running tasks finish. No worker starts another until the queue is resumed.";
  return button(verb, () =>
    confirmAndPost(`${verb} ${name}?`, { detail, verb }, `queues/${verb.toLowerCase()}`, { queue: name }));
}

const outbox = (queue) => (queue.outbox ? `${count(queue.outbox)} (${duration(queue.outbox_age)})` : "0");

const linked = (number, page, query) => (number ? link(count(number), page, query) : count(number));

/** The queues that need a look come first. The rest go by name, so that rows seldom move. */
export const byUrgency = (queues) => queues.toSorted((a, b) => urgency(b) - urgency(a));

const urgency = (queue) => (queue.oldest_age > 10 || (queue.oldest_age == null && queue.backlog > 0)) * 2 + Boolean(queue.paused);

export const queueTable = (queues, status, whenEmpty = empty("No queue is known", "They appear once the broker answers.")) =>
  h("div.queues", table(queues, [
    ["Queue", (queue) => queueName(link(queue.name, "queue", { name: queue.name }), queue.paused), "name"],
    ["Trend", (queue) => sparkline(queue.line, `The backlog of ${queue.name}`, heldBack(queue) ? "warn" : "accent")],
    ["Backlog", (queue) => count(queue.backlog), "number"],
    ["Oldest", oldest, "number"],
    ["Held back by", causes, "optional"],
    ["Running", (queue) => count(queue.running), "number.optional"],
    ["Workers", (queue) => count(queue.workers), "number.optional"],
    queues.some((queue) => queue.outbox) && ["Outbox", outbox, "number.optional"],
    ["Delayed", (queue) => linked(queue.later, "delayed", { queue: queue.name }), "number.optional"],
    queues.some((queue) => queue.waiting) &&
      ["Suspended", (queue) => linked(queue.waiting, "tasks", { queue: queue.name, state: "WAITING" }), "number.optional"],
    ["Dead", (queue) => linked(queue.dead, "dead", { queue: queue.name }), "number.optional"],
    !status.read_only && ["", pauseButton, "number.optional"],
  ], whenEmpty, (queue) => queue.name));
