// How a job reads, in the list and on its own page.

import { h } from "../dom.js";
import { duration, when } from "../format.js";
import { confirmAndPost, link } from "../parts.js";

export const hasEnded = (job) => ["SUCCESS", "FAILURE", "REJECTED", "REVOKED"].includes(job.state);

const isDelayed = (job, now) => job.state === "PENDING" && new Date(job.eta ?? 0) / 1000 > now;

/** The words of the list's tabs, each with its tone. */
const BADGES = {
  PENDING: ["queued", "muted"],
  RECEIVED: ["prefetched", "muted"],
  RETRY: ["retrying", "warn"],
  STARTED: ["running", "accent"],
  UNKNOWN: ["lost", "bad"],
  WAITING: ["suspended", "warn"],
  SUCCESS: ["succeeded", "good"],
  FAILURE: ["failed", "bad"],
  REJECTED: ["rejected", "bad"],
  REVOKED: ["revoked", "other"],
};

export function stateBadge(job, now) {
  if (job.never_ran) return h("span.badge.muted", "never ran");
  if (isDelayed(job, now)) return h("span.badge.muted", "delayed");
  const [word, tone] = BADGES[job.state];
  return h(`span.badge.${tone}`, word);
}

export const ranFor = (job, now) =>
  duration(job.state === "STARTED" && job.started ? Math.max(0, now - job.started) : job.runtime);

export const awaited = ({ kind, name, until }) => `${kind} “${name}”${until ? ` until ${when(until)}` : ""}`;

/** For a job that another step of its workflow has ended. */
export function stoppedBy({ never_ran, stopped_by: step, state }) {
  if (!never_ran && !step) return null;
  const culprit = step ? ["step ", link(step.task, "task", { id: step.id })] : "an earlier step";
  return [never_ran ? "Never ran: " : "Stopped: ", culprit, state === "REVOKED" ? " was revoked" : " failed"];
}

export function revoke({ uuid, name }, terminate) {
  const verb = terminate ? "Terminate" : "Revoke";
  const effect = terminate ? "It is stopped now, and does not retry." : "It will not start or retry.";
  const detail = [h("code", uuid), h("br"), effect];
  return confirmAndPost(`${verb} ${name ?? "this job"}?`, { detail, verb, tone: "danger" }, "revoke", { id: uuid, terminate });
}
