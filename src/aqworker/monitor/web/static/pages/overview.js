import { get } from "../api.js";
import { chart } from "../chart.js";
import { h } from "../dom.js";
import { count, duration, rate } from "../format.js";
import { card, choices, empty, heading, href, link, table, tile } from "../parts.js";

const SPANS = { "2 min": "120", "10 min": "600", "1 hour": "3600" };

export const overview = {
  load: ({ seconds = "120" }) => get("history", { seconds }),
  draw({ points, tasks }, { seconds = "120" }, status) {
    const sum = (field) => status.queues.reduce((total, queue) => total + queue[field], 0);
    const { succeeded, failed } = status.recent;
    return [
      heading("Overview", choices(SPANS, seconds, (seconds) => href("overview", { seconds }))),
      h("div.tiles",
        tile("Workers", count(status.workers), status.workers ? null : "bad"),
        tile("Running", count(status.running)),
        tile("Waiting", count(sum("ready"))),
        tile("Succeeded / s", rate(succeeded)),
        tile("Failed / s", rate(failed), failed ? "bad" : null),
        tile("Dead letters", count(sum("dead")))),
      h("div.pair",
        chart("Throughput", points, { succeeded: ["succeeded / s", "good"] }, rate, 1),
        chart("Failures", points, { retried: ["retried / s", "warn"], failed: ["failed / s", "bad"] }, rate, 1),
        chart("Run time", points, { p95: ["95%", "other"], median: ["median", "accent"] }, duration, 0.001),
        chart("Queue depth", points, { ready: ["waiting", "accent"] }, rate, 2),
        card("Queues", queueTable(status.queues)),
        card("Tasks since the dashboard started", taskTable(tasks))),
    ];
  },
};

const outbox = (queue) => (queue.outbox ? `${count(queue.outbox)} (${duration(queue.outbox_age)})` : "0");

const queueTable = (queues) => table(queues, [
  ["Queue", (queue) => queue.name, "wide"],
  ["Workers", (queue) => (queue.workers || !queue.ready ? count(queue.workers) : h("b.bad", "none")), "number"],
  ...(queues.some((queue) => queue.outbox) ? [["Outbox", outbox, "number"]] : []),
  ["Waiting", (queue) => count(queue.ready), "number"],
  ["Held", (queue) => count(queue.unacked), "number"],
  ["Delayed", (queue) => count(queue.delayed), "number"],
  ["Dead", (queue) => (queue.dead ? link(count(queue.dead), "dead", { queue: queue.name }) : "0"), "number"],
], empty("No queue is known", "They appear once the broker answers."));

const taskTable = (tasks) => table(tasks, [
  ["Task", ({ name }) => link(name, "tasks", { q: name }), "wide"],
  ["Succeeded", (task) => count(task.succeeded), "number"],
  ["Failed", ({ name, failed }) =>
    (failed ? link(count(failed), "tasks", { q: name, state: "FAILURE,REJECTED" }) : "0"), "number"],
  ["Median", (task) => duration(task.median), "number"],
  ["95%", (task) => duration(task.p95), "number"],
], empty("No task has ended yet", "Enqueue one, and it is counted here."));
