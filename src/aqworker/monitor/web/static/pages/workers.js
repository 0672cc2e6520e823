import { get, post } from "../api.js";
import { h } from "../dom.js";
import { call, count, duration } from "../format.js";
import {
  badge, button, card, confirmAndPost, cutNote, empty, facts, form, heading, link, notes, progress,
  queueName, table, taskName, tile,
} from "../parts.js";
import { revoke } from "./jobs.js";

const STATUSES = ["running", "shutting down", "blocked", "lost", "stopped"];
const TONES = { "shutting down": "warn", blocked: "warn", lost: "bad" };

const started = ({ stats, heartbeat }) =>
  (stats ? Object.values(stats.total).reduce((sum, each) => sum + each, 0) : heartbeat?.processed);
const usage = (slots) => (slots?.[1] ? slots.map(count).join(" / ") : "–");
const queueLink = (name, paused) => queueName(link(name, "queue", { name }), paused?.includes(name));
const queueList = ({ queues, paused }) =>
  queues.map((queue, index) => [index ? ", " : "", queueLink(queue, paused)]);
const isAlive = ({ status }) => status !== "stopped" && status !== "lost";

/** A figure from an earlier answer would pass for a current one. */
const current = (cell) => (node) => (node.answers ? cell(node) : "–");

export const workers = {
  load: () => get("workers"),
  draw: (nodes) => [
    heading("Workers", tally(nodes)),
    card(null, [
      table(nodes, [
        ["Worker", ({ name, detail }) => [link(name, "worker", { name }), detail && h("small", detail)], "stacked.worker"],
        ["Status", (node) => badge(node.status)],
        ["Queues", queueList, "wide.optional"],
        ["Coroutines", current((node) => usage(node.slots.coroutines)), "number.optional"],
        ["Pool", current((node) => usage(node.slots.pool)), "number.optional"],
        ["Started", (node) => count(started(node)), "number.optional"],
        ["Loop lag", current((node) => duration(node.stats.loop_lag)), "number.optional"],
        ["Uptime", current((node) => duration(node.stats.uptime)), "number.optional"],
      ], empty("No worker is running", "Start one with ", h("code", "aqworker -A your.tasks run"), "."),
      (node) => node.name),
      notes(["A worker that went while the dashboard ran stays listed: for 10 minutes if it stopped, and for an hour if it was lost."]),
    ]),
  ],
};

function tally(nodes) {
  const counts = STATUSES.map((status) => [nodes.filter((node) => node.status === status).length, status]);
  return h("span.muted", counts.filter(([n]) => n).map(([n, status]) => `${count(n)} ${status}`).join(", "));
}

export const worker = {
  section: "workers",
  load: workers.load,
  draw(nodes, { name }, status) {
    const node = nodes.find((each) => each.name === name);
    if (!node) {
      const advice = ["It may have gone a while ago. See ", link("the workers that are known", "workers"), "."];
      return [heading(name), card(null, empty("No worker has this name", advice))];
    }
    const order = (command, args = {}) => ({ command, arguments: args, worker: node.id });
    const controls = {
      send: (command, args) => post("control", order(command, args)),
      confirm: (question, options, command, args) => confirmAndPost(question, options, "control", order(command, args)),
      tools: (...buttons) => (status.read_only || !node.id || !isAlive(node) ? [] : buttons),
    };
    const shutDown = () => controls.confirm(`Shut ${name} down?`,
      { detail: "Its running tasks may finish first.", verb: "Shut down", tone: "danger" }, "shutdown");
    return [
      heading([name, " ", badge(node.status)],
        controls.tools(!node.shutdown && button("Shut down", shutDown, "danger"))),
      statusNotice(node),
      node.stats && [
        node.answers && tiles(node),
        activeCard(node, controls),
        h("div.pair", poolCard(node, controls), queueCard(node, controls)),
        limitCard(node, controls),
      ],
    ].flat();
  },
};

function statusNotice({ status, detail, heartbeat, stats, answers }) {
  const id = status === "blocked" && heartbeat?.blocking_job;
  return detail && h(`div.notice.${TONES[status] ?? "muted"}`, h("span",
    detail,
    id && [" ", link("Open the job", "task", { id }), "."],
    stats && !answers && " What follows is from its last answer."));
}

const tiles = (node) => h("div.tiles",
  tile("Coroutines", usage(node.slots.coroutines)),
  tile("Pool", usage(node.slots.pool)),
  tile("Prefetched", count(node.reserved)),
  tile("Started", count(started(node))),
  tile("Loop lag", duration(node.stats.loop_lag)),
  tile("Uptime", duration(node.stats.uptime)));

function activeCard({ active, running, answers }, { tools }) {
  const rows = table(active, [
    ["Task", (task) => link(taskName(task.name), "task", { id: task.uuid })],
    ["Arguments", call, "wide.code.optional"],
    ["Progress", (task) => task.progress && progress(task.progress), "optional"],
    [answers ? "Running for" : "Had run for", (task) => duration(task.runtime), "number"],
    ["", (task) => tools(button("Terminate", () => revoke(task, true))), "number"],
  ], answers ? empty("Nothing is running", "This worker has no task.") : empty("Nothing was running"),
  (task) => task.uuid);
  const rest = ["These have run the longest. ", link("See all running tasks", "tasks", { state: "STARTED" }), "."];
  return card(answers ? "Active tasks" : "Last known tasks",
    [h("div.bounded", rows), cutNote(active.length, running, rest)]);
}

function poolCard({ stats, heartbeat, has_pool, shutdown }, { send, confirm, tools }) {
  const { pool, autoscaler, rusage, coroutines } = stats;
  const size = has_pool ? pool["max-concurrency"] : coroutines.max;
  const number = { type: "number", required: true, min: 1 };
  const resize = () => form("Resize this worker", {
    detail: "No running task is stopped. The sizes last until the worker restarts.",
    fields: {
      coroutines: { ...number, label: "Coroutine slots", value: coroutines.max },
      ...(has_pool && !autoscaler && { pool: { ...number, label: "Pool size", value: size } }),
    },
    verb: "Resize",
    // A pool that cannot be resized, such as the solo pool, would refuse even its present size.
    submit: (given) => send("resize", {
      coroutines: Number(given.coroutines),
      pool: given.pool && Number(given.pool) !== size ? Number(given.pool) : null,
    }),
  });
  const autoscale = () => form(`Let the ${has_pool ? "pool" : "coroutine slots"} follow the work`, {
    fields: {
      min: { ...number, min: 0, label: "At least", value: autoscaler?.min ?? 1 },
      max: { ...number, label: "At most", value: autoscaler?.max ?? size },
    },
    submit: ({ min, max }) => send("autoscale", { min: Number(min), max: Number(max) }),
  });
  const stopAutoscaling = () =>
    confirm("Turn autoscaling off?", { detail: "The present size is kept.", verb: "Turn off" }, "autoscale_off");
  return card("Size and process", facts({
    "Coroutine slots": count(coroutines.max),
    "Pool size": has_pool ? count(size) : "no task needs a pool",
    Autoscale: autoscaler ? `from ${autoscaler.min} to ${autoscaler.max}` : "off",
    "Prefetch limit": count(stats.prefetch_count),
    "Process ids": [stats.pid, ...pool.processes].join(", "),
    "CPU time": duration(rusage.utime + rusage.stime),
    "Load average": heartbeat?.loadavg.join(", "),
    Software: heartbeat && `${heartbeat.sw_ident} ${heartbeat.sw_ver} on ${heartbeat.sw_sys}`,
  }), !shutdown && tools(
    button("Resize", resize),
    button("Autoscale", autoscale),
    autoscaler && button("Turn autoscaling off", stopAutoscaling)));
}

function queueCard(node, { send, confirm, tools }) {
  const add = () => form("Take tasks from more queues", {
    fields: { queue: { label: "Queues, separated by commas", required: true, placeholder: "mail, billing" } },
    verb: "Add",
    submit: ({ queue }) => send("add_consumer", { queue }),
  });
  // In a list, a name is taken as it is, even with a comma in it.
  const cancel = (name) => confirm(`Stop taking from ${name}?`, { verb: "Stop" }, "cancel_consumer", { queue: [name] });
  const isOpen = isAlive(node) && !node.shutdown;
  return card("Queues", table(node.queues, [
    ["Queue", (name) => queueLink(name, node.paused), "wide"],
    ["", (name) => tools(button("Stop taking", () => cancel(name))), "number"],
  ], empty("No queue", `This worker takes no ${isOpen ? "tasks until one is added" : "more tasks"}.`), (name) => name),
  isOpen && tools(button("Add queue", add)));
}

function limitCard({ tasks, stats }, { send, tools }) {
  const limitRate = (task_name, { rate_limit }) => form(`Rate limit of ${task_name}`, {
    detail: "For this worker. Leave it empty for no limit.",
    fields: { rate: { label: "Rate", value: rate_limit, placeholder: "200/m" } },
    submit: ({ rate }) => send("rate_limit", { task_name, rate_limit: rate.trim() || null }),
  });
  const limitTime = (task_name, limits) => form(`Time limits of ${task_name}`, {
    detail: "For runs that start later on this worker. Leave one empty for no limit.",
    fields: {
      soft: { label: "Soft", value: limits.soft_time_limit, placeholder: "25s" },
      hard: { label: "Hard", value: limits.time_limit, placeholder: "30s" },
    },
    submit: ({ soft, hard }) => send("time_limit", { task_name, soft: soft.trim(), hard: hard.trim() }),
  });
  return card("Registered tasks", table(Object.entries(tasks), [
    ["Task", ([name]) => link(taskName(name), "tasks", { task: name }), "wide"],
    ["Started", ([name]) => count(stats.total[name] ?? 0), "number.optional"],
    ["Rate limit", ([, limits]) => limits.rate_limit ?? "–", "number"],
    ["Soft limit", ([, limits]) => duration(limits.soft_time_limit), "number.optional"],
    ["Hard limit", ([, limits]) => duration(limits.time_limit), "number.optional"],
    ["", (task) => h("div.tools", tools(
      button("Rate", () => limitRate(...task)), button("Time", () => limitTime(...task))))],
  ], empty("No task is registered", "The worker's app declares none."), ([name]) => name));
}
