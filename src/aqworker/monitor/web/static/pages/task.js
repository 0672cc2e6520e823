// One job.

import { get } from "../api.js";
import { h } from "../dom.js";
import { call, count, duration, relative, when } from "../format.js";
import { button, card, facts, heading, href, link, progress, table, taskName } from "../parts.js";
import { awaited, hasEnded, ranFor, revoke, stateBadge, stoppedBy } from "./jobs.js";

export const task = {
  section: "tasks",
  /** Arguments can be large and do not change, so they are read once. */
  async load({ id = "" }, last) {
    const job = await get("task", { id });
    const isSame = last?.whole && ["sent", "args", "kwargs"].every((field) => last[field] === job[field]);
    const whole = isSame ? last.whole : await get("task/arguments", { id }).catch(() => null);
    return { ...job, whole };
  },
  draw: (job, _, status) => [
    heading([taskName(job.name ?? job.uuid), " ", stateBadge(job, status.now)], related(job), actions(job, status)),
    remarks(job).map((remark) => h("p.remark", remark)),
    h("div.pair", callCard(job, status.now), !job.never_ran && runCard(job, status.now)),
    errorCard(job),
    attemptsCard(job),
    job.result && card("Result", h("pre", job.result),
      /\.\.\.['"]?$/.test(job.result) && h("span.muted", "Only its start is shown")),
    argumentsCard(job),
  ],
};

const buttonLink = (text, page, query) => h("a.button", { href: href(page, query) }, text);

function related(job) {
  const isInWorkflow = job.workflow_id || job.never_ran || job.name === "<group>";
  const hasDied = (["FAILURE", "REJECTED"].includes(job.state) || job.expired) && !stoppedBy(job);
  return [
    (isInWorkflow || job.is_durable)
      && buttonLink(isInWorkflow ? "Workflow" : "Steps and waits", "workflow", { id: job.uuid }),
    !isInWorkflow && !job.is_durable && job.recorded && Boolean(job.started)
      && buttonLink("Jobs it enqueued", "workflow", { id: job.uuid }),
    hasDied && buttonLink("Dead letter", "dead", { queue: job.queue, q: job.uuid }),
  ];
}

function actions(job, { read_only }) {
  const isRunning = job.state === "STARTED";
  return !read_only && !hasEnded(job) && button(isRunning ? "Terminate" : "Revoke", () => revoke(job, isRunning), "danger");
}

const remarks = (job) => [
  stoppedBy(job),
  job.state === "UNKNOWN" && (job.recorded
    ? "Its worker was lost: the job was started, and no worker holds it now."
    : "No worker holds it, and its end was not heard."),
  job.terminated && "It was stopped while it ran.",
  job.expired && "It expired before it could start.",
  !job.recorded && "History does not have this job. All that is shown comes from events that this dashboard has heard.",
].filter(Boolean);

function callCard(job, now) {
  const other = (id, page) => id && id !== job.uuid && link(id, page, { id });
  const moment = (at) => at && [when(at), " ", h("span.muted", relative(at, now))];
  return card("Call", facts({
    Id: h("code", job.uuid),
    Task: job.name && link(job.name, "tasks", { task: job.name }),
    Queue: job.queue && link(job.queue, "queue", { name: job.queue }),
    Enqueued: moment(job.sent),
    Due: moment(job.eta),
    Expires: moment(job.expires),
    Parent: other(job.parent_id, "task"),
    // The root of a workflow that begins with a group is only its first member.
    Root: !job.workflow_id && other(job.root_id, "workflow"),
  }));
}

const runCard = (job, now) => card("Run", facts({
  Attempt: String(job.retries + 1),
  Worker: job.hostname && link(job.hostname, "worker", { name: job.hostname }),
  Process: job.pid,
  Waited: job.wait == null ? null : duration(job.wait),
  Started: job.started && when(job.started),
  Ended: hasEnded(job) ? when(job.timestamp) : null,
  "Ran for": job.started && ranFor(job, now),
  Progress: job.progress && progress(job.progress),
  "Waits for": job.state === "WAITING" && job.waiting_for.map((each) => h("div", awaited(each))),
}));

function errorCard(job) {
  const title = !hasEnded(job) || job.state === "SUCCESS" ? "The last failed attempt's error" : "Error";
  return job.exception && !stoppedBy(job) && card(title, h("pre", job.traceback || job.exception));
}

function attemptsCard({ earlier_attempts: attempts, attempts_left_out: missing }) {
  return attempts.length > 0 && card("Earlier attempts", table(attempts, [
    ["Attempt", (each) => each.attempt],
    ["Ended", (each) => when(each.at), "muted.optional"],
    ["Worker", (each) => each.worker, "muted.optional"],
    ["Error", (each) => each.error, "wide.code.wrapped"],
  ]), missing > 0 && h("span.muted", `${count(missing)} more after the first are not kept`));
}

function argumentsCard(job) {
  const { text, abridged } = job.whole?.text == null ? { text: call(job), abridged: job.abridged } : job.whole;
  const absence = job.args === null ? "Its arguments were not recorded." : "It takes none.";
  const caveat = job.hides_arguments ? "Shown only for a task that is known not to hide them" : abridged && "Long values are cut, as they are not kept whole";
  return card("Arguments", text ? h("pre", text) : h("p.note", absence), caveat && h("span.muted", caveat));
}
