import { get } from "../api.js";
import { chart } from "../chart.js";
import { h } from "../dom.js";
import { count, duration, rate } from "../format.js";
import { card, cutNote, empty, heading, link, notes, table, taskName, tile } from "../parts.js";
import { byUrgency, oldest, queueTable, spans } from "./queue-parts.js";

const MOST_QUEUES = 10;
const TONES = ["accent", "warn", "good", "other", "bad"];

export const overview = {
  async load({ seconds = "120" }) {
    const [history, queues] = await Promise.all([get("history", { seconds }), get("queues", { seconds })]);
    return { ...history, queues };
  },
  draw({ points, tasks, tasks_cut, backlogs, queues }, query, status) {
    const sum = (field) => queues.reduce((total, queue) => total + queue[field], 0);
    const { succeeded, failed } = status.recent;
    return [
      heading("Overview", spans("overview", query)),
      h("div.tiles",
        workerTile(status.workers_by_status),
        tile("Running", count(status.running)),
        tile("Backlog", count(sum("backlog"))),
        tile("Oldest", oldestOfAll(queues)),
        tile("Succeeded/s", rate(succeeded)),
        tile("Failed/s", rate(failed), failed ? "bad" : null),
        tile("Dead letters", count(sum("dead")))),
      h("div.pair",
        chart("Throughput", points, { succeeded: ["succeeded / s", "good"] }, rate, 1),
        chart("Failures", points, { retried: ["retried / s", "warn"], failed: ["failed / s", "bad"] }, rate, 1),
        chart("Run time", points, { p95: ["95%", "other"], median: ["median", "accent"] }, duration, 0.001),
        backlogChart(points, backlogs, queues.length)),
      card("Queues", [
        queueTable(mostUrgent(queues), status),
        cutNote(MOST_QUEUES, queues.length, link("See them all", "queues")),
      ]),
      card("Tasks since the dashboard started", [
        taskTable(tasks),
        notes(tasks_cut && [`Only the first ${count(tasks.length)} task names are counted here. The charts cover all.`]),
      ]),
    ];
  },
};

function workerTile({ running = 0, stopped, ...others }) {
  const rest = Object.entries(others).map(([status, workers]) => `${count(workers)} ${status}`);
  const element = tile("Workers", count(running), running ? null : "bad");
  if (rest.length) element.append(h("small", link(rest.join(", "), "workers")));
  return element;
}

function oldestOfAll(queues) {
  const ages = queues.map((queue) => queue.oldest_age);
  const [most, isOpen] = [Math.max(0, ...ages), ages.includes(null) || queues.some((queue) => queue.age_is_lower_bound)];
  const backlog = queues.some((queue) => queue.backlog);
  return oldest({ backlog, oldest_age: isOpen && !most ? null : most, age_is_lower_bound: isOpen });
}

function mostUrgent(queues) {
  const deepest = queues.toSorted((a, b) => b.backlog - a.backlog);
  const chosen = new Set(byUrgency(deepest).slice(0, MOST_QUEUES));
  return byUrgency(queues.filter((queue) => chosen.has(queue)));
}

function backlogChart(points, backlogs, total) {
  const series = Object.fromEntries(backlogs.map(({ name }, at) => [at, [link(name, "queue", { name }), TONES[at]]]));
  const lines = points.map(({ at }, x) => ({ at, ...backlogs.map(({ line }) => line[x]) }));
  const title = total > backlogs.length ? `Backlog of ${backlogs.length} of ${count(total)} queues, by growth` : "Backlog by queue";
  return chart(title, lines, series, rate, 2);
}

const taskTable = (tasks) => table(tasks, [
  ["Task", ({ name }) => link(taskName(name), "tasks", { task: name }), "wide"],
  ["Succeeded", (task) => count(task.succeeded), "number"],
  ["Failed", ({ name, failed }) =>
    (failed ? link(count(failed), "tasks", { task: name, state: "FAILURE,REJECTED" }) : "0"), "number"],
  ["Median", (task) => duration(task.median), "number"],
  ["95%", (task) => duration(task.p95), "number.optional"],
], empty("No task has ended yet", "Enqueue one, and it is counted here."));
