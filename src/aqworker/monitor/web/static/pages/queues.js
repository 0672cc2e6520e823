// The list of queues, and the page of one.

import { get } from "../api.js";
import { chart } from "../chart.js";
import { h } from "../dom.js";
import { count, plural, rate } from "../format.js";
import {
  badge, button, card, confirmAndPost, empty, filters, heading, href, link, notes, queueName, searchBox,
  table, taskName, tile,
} from "../parts.js";
import { CAUSES, age, byUrgency, heldBack, oldest, pauseButton, queueTable, spans } from "./queue-parts.js";

const KEYS_KEPT_FOR = 4000;

export const queues = {
  every: 2,
  load: ({ seconds = "120" }) => get("queues", { seconds }),
  draw(all, query, status) {
    const name = query.q?.trim();
    const words = (query.q ?? "").toLowerCase().split(/\s+/);
    const found = all.filter(({ name }) => words.every((word) => name.toLowerCase().includes(word)));
    return [
      heading("Queues", spans("queues", query)),
      (all.length > 10 || Boolean(query.q || status.queues_caveat)) &&
        filters(searchBox(query.q, (q) => location.replace(href("queues", { ...query, q })), "Search by name")),
      card(null, queueTable(byUrgency(found), status, all.length ? empty("No queue matches") : undefined)),
      status.queues_caveat && h("p.note", status.queues_caveat, " ", name
        ? link(["Look up the queue ", h("code", name)], "queue", { name })
        : "To look one up, type its whole name."),
    ];
  },
};

export const queue = {
  section: "queues",
  async load({ name = "", seconds = "120" }, before) {
    const figures = await get("queue", { name, seconds });
    const isFresh = before && Date.now() - before.keysAt < KEYS_KEPT_FOR;
    const [keys, keysAt] = isFresh ? [before.keys, before.keysAt] : [await get("queue/keys", { name }), Date.now()];
    return { ...figures, keys, keysAt };
  },
  draw(queue, query, status) {
    const { name, points } = queue;
    return [
      heading(queueName(name, queue.paused), spans("queue", query),
        !status.read_only && [pauseButton(queue), purgeButton(queue)]),
      purgeNotice(queue),
      h("div.tiles",
        tile("Backlog", count(queue.backlog), heldBack(queue) ? "warn" : null),
        tile("Oldest", oldest(queue)),
        tile("Running", count(queue.running)),
        tile("Delayed", count(queue.later)),
        tile("Suspended", count(queue.waiting)),
        tile("Dead letters", count(queue.dead), queue.dead ? "bad" : null)),
      h("p.queue-links",
        link("Its tasks →", "tasks", { queue: name }),
        link("Its delayed tasks →", "delayed", { queue: name }),
        link("Its dead letters →", "dead", { queue: name })),
      h("div.pair",
        chart("Backlog", points, { backlog: ["due, not started", "accent"] }, rate, 2),
        chart("Age of the oldest task", points, { oldest_age: ["waited", "other"] }, age, 10),
        card("What the backlog waits for", reasons(queue)),
        card("Workers", workerTable(queue))),
      card("Busiest keys", [keyTable(queue.keys), notes(queue.keys.notes)]),
      notes(queue.notes),
    ];
  },
};

function purgeButton({ name, backlog, prefetched, later, waiting, outbox, running, dead, purge }) {
  const kinds = { due: backlog - prefetched, delayed: later, suspended: waiting, "in the outbox": outbox };
  const counted = Object.entries(kinds).filter(([, number]) => number);
  const total = counted.reduce((sum, [, number]) => sum + number, 0);
  const detail = [
    h("b", `This deletes ${plural(total, "task")}`),
    counted.length > 0 && ` (${counted.map(([kind, number]) => `${count(number)} ${kind}`).join(", ")})`,
    later == null && ", and any delayed ones, which cannot be counted",
    ". Their jobs end as revoked, and cannot be brought back.", h("br"), h("br"),
    `It leaves ${count(running)} running, ${count(prefetched)} that workers have prefetched, and `,
    `${plural(dead, "dead letter")}.`,
    prefetched > 0 && " To purge the prefetched ones too, pause the queue first.",
  ];
  const options = { detail, verb: "Purge", tone: "danger" };
  const element = button("Purge", () => confirmAndPost(`Purge ${name}?`, options, "queues/purge", { queue: name }), "danger");
  element.disabled = Boolean(purge?.is_running);
  return element;
}

function purgeNotice({ purge, backlog, prefetched, later }) {
  if (purge?.error) return h("div.notice.bad", h("span", h("b", "The last purge stopped part of the way: "), purge.error));
  return Boolean(purge?.is_running) &&
    h("div.notice.accent", h("span", h("b", "Purging."), ` ${count(backlog - prefetched + later)} to go.`));
}

function reasons(queue) {
  const rest = queue.backlog - heldBack(queue);
  const rows = [
    ...Object.entries(queue.held_back).map(([cause, tasks]) => [...CAUSES[cause], tasks]),
    ...(rest > 0 ? [["a slot", "Nothing is known to hold them back. They wait for a free slot.", rest]] : []),
  ];
  return h("div.reasons", table(rows, [
    ["Cause", ([cause]) => cause],
    ["Tasks", ([, , tasks]) => count(tasks), "number"],
    ["", ([, why]) => why, "wide.muted"],
  ], empty("Nothing waits", "Every task that is due has started.")));
}

const workerTable = ({ consumers, name }) => table(consumers, [
  ["Worker", (worker) => link(worker.name, "worker", { name: worker.name }), "wide"],
  ["Status", (worker) => badge(worker.status)],
  ["Running", (worker) => count(worker.running ?? 0), "number"],
  ["Prefetched", (worker) => count((worker.prefetched ?? 0) + (worker.throttled ?? 0)), "number.optional"],
], empty("No worker consumes this queue", "Start one with ", h("code", `aqworker run -Q ${name}`), "."),
(worker) => worker.name);

const keyTable = ({ keys, is_estimate }) => table(keys, [
  ["Key", ({ key }) => h("span", { title: key }, key), "half.code"],
  ["Option", ({ option }) => option, "muted"],
  ["Tasks", ({ tasks }) => tasks.map((task, at) => [at > 0 && ", ", link(taskName(task), "tasks", { task })]), "half.optional"],
  ["Queued", ({ waiting }) => (waiting == null ? "few" : `${is_estimate ? "≈ " : ""}${count(waiting)}`), "number"],
  ["Running", ({ running }) => count(running), "number"],
], is_estimate
  ? empty("No key stands out")
  : empty("No job here has a key", "Keys come from ordered_by, fair_by, limit_key and debounce."));
