import { get } from "../api.js";
import { h } from "../dom.js";
import { call, duration, when } from "../format.js";
import {
  act, ask, badge, button, card, choices, empty, facts, heading, href, link, progress, table,
} from "../parts.js";

const STATES = {
  All: "",
  Running: "STARTED",
  Waiting: "PENDING,RECEIVED,RETRY",
  Succeeded: "SUCCESS",
  Failed: "FAILURE,REJECTED",
  Revoked: "REVOKED",
};
const FINAL = ["SUCCESS", "FAILURE", "REJECTED", "REVOKED"];

const ranFor = (task, now) =>
  duration(task.state === "STARTED" && task.started ? Math.max(0, now - task.started) : task.runtime);

export async function revoke({ uuid, name }, terminate) {
  const verb = terminate ? "Terminate" : "Revoke";
  const effect = terminate ? "It is stopped now, and does not retry." : "It will not start or retry.";
  const detail = [h("code", uuid), h("br"), effect];
  if (await ask(`${verb} ${name}?`, { detail, verb, tone: "danger" })) {
    act("revoke", { id: uuid, terminate });
  }
}

export const tasks = {
  load: ({ q = "", state = "" }) => get("tasks", { q, state }),
  draw(found, { q = "", state = "" }, status) {
    const oninput = ({ target }) => location.replace(href("tasks", { q: target.value, state }));
    const placeholder = "Search ids, names, arguments, errors";
    const nothing = q || state
      ? empty("No task matches", "Recent tasks are searched. ",
        q && ["For an older one, ", link("look this up as an id", "task", { id: q.trim() }), "."])
      : empty("No task yet", "Tasks appear here as soon as a worker takes them.");
    return [
      heading("Tasks",
        h("input.search", { type: "search", value: q, placeholder, "aria-label": "Search", oninput }),
        choices(STATES, state, (state) => href("tasks", { q, state }))),
      card(null, table(found, [
        ["Time", (task) => when(task.timestamp), "muted"],
        ["Task", (task) => link(task.name ?? task.uuid, "task", { id: task.uuid })],
        ["State", (task) => badge(task.state)],
        ["Arguments", call, "half.code"],
        ["Outcome", outcome, "half.code"],
        ["Worker", (task) => task.hostname, "muted"],
        ["Ran for", (task) => ranFor(task, status.now), "number"],
      ], nothing, (task) => task.uuid)),
    ];
  },
};

function outcome(task) {
  if (task.state === "SUCCESS") return task.result;
  if (task.state === "STARTED" && task.progress) return progress(task.progress);
  return task.exception && h("span.bad", task.exception);
}

export const task = {
  section: "tasks",
  load: ({ id }) => get("task", { id }),
  draw(task, _, status) {
    const job = (id) => id && id !== task.uuid && link(id, "task", { id });
    const text = (title, content) => content && card(title, h("pre", content));
    const isOpen = !status.read_only && !FINAL.includes(task.state);
    return [
      heading([task.name, " ", badge(task.state)], isOpen && (task.state === "STARTED"
        ? button("Terminate", () => revoke(task, true), "danger")
        : button("Revoke", () => revoke(task, false), "danger"))),
      h("div.pair",
        card("Call", facts({
          Id: h("code", task.uuid),
          Arguments: task.args && h("code", task.args),
          Keywords: task.kwargs && h("code", task.kwargs),
          Queue: task.queue,
          Enqueued: task.sent && when(task.sent),
          Due: task.eta && when(task.eta),
          Expires: task.expires && when(task.expires),
          Parent: job(task.parent_id),
          Root: job(task.root_id),
        })),
        card("Run", facts({
          Attempt: String(task.retries + 1),
          Worker: task.hostname && link(task.hostname, "worker", { name: task.hostname }),
          Process: task.pid,
          Waited: task.wait == null ? null : duration(task.wait),
          Started: task.started && when(task.started),
          "Ran for": ranFor(task, status.now),
          Progress: task.progress && progress(task.progress),
          Note: note(task),
        }))),
      text("Result", task.result),
      text(task.state === "SUCCESS" ? "An earlier attempt's error" : "Error", task.traceback || task.exception),
    ];
  },
};

function note({ state, terminated, expired }) {
  if (state === "UNKNOWN") return "No worker holds it, and its end was not heard.";
  return (terminated && "It was stopped while it ran.") || (expired && "It expired before it could start.");
}
