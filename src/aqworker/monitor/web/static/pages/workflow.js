// The picture of a workflow or a durable job. A chain runs down the page, and a group across it.

import { get, post } from "../api.js";
import { h } from "../dom.js";
import { count, duration, relative, when } from "../format.js";
import {
  badge, button, card, confirmAndPost, cutNote, empty, facts, form, heading, href, link, notes,
  progress, reload, taskName,
} from "../parts.js";

const ENDED = ["succeeded", "failed", "revoked", "never ran"];
const UNFINISHED = ["running", "retrying", "waiting", "queued", "delayed", "not reached", "unknown", "uncounted"];
const CALLS = { step: "step", sleep: "sleep", signal: "wait_for", run: "run" };
const HIDDEN = "<hidden>";
const BAR_CELLS = 40;

const shortId = (id) => id.replace(/^([0-9a-f]{8})[0-9a-f]{24}/, "$1");
const toneOf = (state) => state.replaceAll(" ", "-");
const jobLink = (id) => h("a.code", { href: href("task", { id }), title: id }, shortId(id));
const moment = (at, view) => `${when(at)} (${relative(at, view.now)})`;

export const workflow = {
  section: "tasks",
  every: 2,
  isPartial: (picture) => picture.is_partial,

  load: ({ id = "", pages = "" }) => get("workflow", { id, pages }).catch((error) => {
    if (error.status === 501) return { lack: error.message };
    throw error;
  }),

  draw(picture, query, status) {
    if (picture.lack) return [heading("Workflow"), card(null, empty("This needs a store", picture.lack))];
    const view = { query, now: status.now, canAct: !status.read_only, focus: picture.job?.id };
    const { job, journal, enqueued } = picture;
    const whole = picture.workflow ?? job;
    const title = picture.workflow ? "Workflow" : job?.is_durable ? "Durable job" : "Job";
    return [
      heading([title, " ", whole && badge(whole.state)], view.canAct && whole && tools(picture, view)),
      picture.action_reports.map((report) => h("div.notice.accent", h("span", report))),
      whole && summary(picture, whole, view),
      picture.workflow && card("Steps", h("div.picture", part(picture.workflow, view))),
      journal && card(["Journal of ", taskName(job.name)], journalBody(job, journal, view)),
      enqueued.length > 0 && card(["Enqueued by ", taskName(job.name)],
        h("div.picture", h("div.members", enqueued.map((box) => part(box, view))))),
      title === "Job" && !enqueued.length && card(null, empty("History has no job that it enqueued")),
      notes(picture.notes),
    ];
  },
};

function summary(picture, whole, view) {
  const { job, workflow, sent_by: sender } = picture;
  const id = whole.id ?? picture.workflow_id;
  const failure = workflow && whole.state === "failed" && firstOf(workflow, "failed");
  const ended = ENDED.includes(whole.state) && whole.ended_at;
  return card(null, h("div.summary", facts({
    Task: !workflow && taskName(job.name),
    [workflow ? "Id" : "Job"]: h("code", whole.id ? link(id, "task", { id }) : id),
    "Resumed from": whole.earlier && spaced(whole.earlier.map(jobLink)),
    [picture.is_run ? "Run by" : "Enqueued by"]: sender && link(shortId(sender), "workflow", { id: sender }),
    Enqueued: picture.sent_at && moment(picture.sent_at, view),
    Ended: ended && `${when(ended)}${picture.sent_at ? `, after ${duration(Math.max(0, ended - picture.sent_at))}` : ""}`,
    "Opened from": workflow && job && job.id !== id && [link(taskName(job.name), "task", { id: job.id }), " ", badge(job.state)],
    "Failed step": failure && [link(taskName(failure.name), "task", { id: failure.id }), " ", h("span.bad", failure.error)],
    Error: whole.error && h("span.bad", whole.error),
    "Waits for": !workflow && job.waiting_for && job.waiting_for.map((each) => h("div", awaited(each, view))),
    Note: !workflow && job.note,
    "Cannot be resumed": picture.not_resumable && `Because ${picture.not_resumable}.`,
  })));
}

const spaced = (items) => items.map((item, at) => [at > 0 && ", ", item]);

function firstOf(box, state) {
  if (box.kind === "call") return box.state === state ? box : null;
  if (box.catches) return null; // its members' failures are results
  return (box.parts ?? []).map((each) => firstOf(each, state)).find(Boolean);
}

// Actions

function tools({ actions, job, workflow }, { query: { id } }) {
  const what = workflow ? "this workflow" : "this job";
  const revoke = (verb, detail, terminate) => button(verb, () =>
    confirmAndPost(`${verb} ${what}?`, { detail, verb, tone: "danger" }, "workflow/revoke", { id, terminate }), "danger");
  const forGood = "It cannot be resumed afterwards.";
  return [
    actions.includes("resume") && button("Resume", () => confirmAndPost(`Resume ${what}?`, {
      detail: "What has failed runs again. Steps that have finished keep their results.", verb: "Resume",
    }, "workflow/resume", { id }), "primary"),
    job?.is_durable && !ENDED.includes(job.state) && button("Signal", () => signal(job.id, wantedBy(job))),
    actions.includes("revoke")
      && revoke("Revoke", `Nothing more of it starts, and what is running goes on to its end. ${forGood}`, false),
    actions.includes("terminate")
      && revoke("Terminate", `Nothing more of it starts, and what is running is stopped. ${forGood}`, true),
  ];
}

const wantedBy = (box) => box.waiting_for?.find(({ kind }) => kind === "signal")?.name;

const signal = (id, name) => form("Send a signal", {
  detail: `The job ${shortId(id)} gets the value from its wait_for, now or when it comes to that.`,
  verb: "Send",
  fields: {
    name: { label: "Name", value: name === HIDDEN ? "" : name, required: true, maxlength: 200 },
    value: { label: "Value, as JSON", multiline: true, placeholder: "null" },
  },
  submit: (values) => post("signal", { id, ...values }),
});

// Boxes

function part(box, view) {
  const body = { chain, group }[box.kind]?.(box, view) ?? node(box, view);
  if (!box.on_error) return body;
  return h("div.guarded", body, h("div.handler", h("small", "on error"), node(box.on_error, { ...view, member: null })));
}

const chain = (box, view) => h("div.chain",
  h("ol", (box.parts ?? []).map((each, at) => h("li", part(each, at ? { ...view, member: null } : view)))),
  pages(box.window, box.parts, "Steps", view));

function group(box, view) {
  const [counts, total] = [box.counts ?? {}, box.window.total];
  const left = UNFINISHED.reduce((sum, state) => sum + (counts[state] ?? 0), 0);
  const isUnderWay = UNFINISHED.slice(0, 5).includes(box.state) && !counts.uncounted;
  return h(`section.group.${toneOf(box.state)}`,
    h("header",
      h("b", `Group of ${count(total)}`), badge(box.state),
      box.catches && h("small", "keeps failures as results"),
      isUnderWay && h("small", `waits for ${count(left)}`)),
    tally(counts, total),
    h("div.members", (box.parts ?? []).map((each) => part(each, { ...view, member: each.position }))),
    pages(box.window, box.parts, "Members", view));
}

const tally = (counts, total) => total > 1 && h("div.tally",
  h("div.bar", Object.entries(counts).map(([state, number]) =>
    Array.from({ length: Math.ceil((Math.min(total, BAR_CELLS) * number) / total) }, () => h(`span.${toneOf(state)}`)))),
  Object.entries(counts).map(([state, number]) => h("small", h(`i.${toneOf(state)}`), `${count(number)} ${state}`)));

function pages(window, shown = [], noun, { query }) {
  if (!window || shown.length === window.total) return null;
  const { key, page, size, total } = window;
  const others = (query.pages ?? "").split(",").filter((each) => each && !each.startsWith(`${key}-`));
  const to = (text, target) => h("a", {
    href: href("workflow", { id: query.id, pages: [...others, `${key}-${target}`].join() }), onclick: turnPage,
  }, text);
  if (!shown.length) return h("div.pages", to(`Show the ${noun.toLowerCase()}`, page));
  const last = page * size + shown.length;
  return h("div.pages",
    page > 0 && to("← Previous", page - 1),
    h("small", `${noun} ${count(page * size + 1)} to ${count(last)} of ${count(total)}`, noun === "Members" && ", failures first"),
    last < total && to("Next →", page + 1));
}

/** Following the link would scroll to the top, away from the box. */
function turnPage(event) {
  event.preventDefault();
  history.pushState(null, "", event.currentTarget.href);
  reload();
}

function node(box, view) {
  const isCall = box.kind === "call";
  const name = isCall ? taskName(box.name) : box.name;
  const wanted = wantedBy(box);
  return h(`div.node.${toneOf(box.state)}`, { "aria-current": box.id && box.id === view.focus && "true" },
    h("b", !isCall && h("small", CALLS[box.kind], " "), box.id ? link(name, "task", { id: box.id }) : name),
    h("small.details", badge(box.state), " ", spaced([
      view.member != null && `#${count(view.member + 1)}`,
      timing(box, view),
      box.attempt > 1 && `attempt ${box.attempt}`,
      box.is_kept && "kept",
      box.earlier && ["resumed from ", jobLink(box.earlier.at(-1))],
      box.is_durable && box.id !== view.focus && link("journal", "workflow", { id: box.id }),
      box.workflow && link("workflow", "workflow", { id: box.workflow }),
    ].filter(Boolean))),
    box.progress && progress(box.progress),
    box.error && h("p.error", box.error),
    box.value && h("code", box.value),
    box.note && h("small", box.note),
    box.waiting_for?.slice(0, 3).map((each) => h("small", "Waits for ", awaited(each, view))),
    box.waiting_for?.length > 3 && h("small", "and more"),
    wanted && view.canAct && box.id !== view.focus && button("Signal", () => signal(box.id, wanted)));
}

function timing({ state, started_at: started, ended_at: ended, until, queue }, view) {
  if (started && ended) return duration(Math.max(0, ended - started));
  if (ENDED.includes(state)) return null;
  if (until) return `until ${moment(until, view)}`;
  if (started && ["running", "waiting"].includes(state)) return `for ${duration(Math.max(0, view.now - started))}`;
  return state === "queued" && queue && `in ${queue}`;
}

const awaited = ({ kind, name, until }, view) =>
  [`the ${kind} `, h("code", name), until && ` until ${moment(until, view)}`];

function journalBody(job, { steps = [], window, counts = {}, signals = [], signal_count: total = 0 }, view) {
  const work = (box) => box.parts && h("div.work", box.parts.map((each) => part(each, view)));
  return [
    h("div.picture",
      window && tally(counts, window.total),
      h("div.chain.journal", h("ol",
        steps.map((box) => h("li", node(box, view), work(box))),
        job.state === "running" && h("li", h("div.node.running", h("small", "The task is running. A step shows here once it has ended.")))),
      !window?.total && job.state !== "running" && h("small", "The journal has no steps."),
      pages(window, steps, "Steps", view)),
      total > 0 && h("div.signals", h("b", "Signals that no wait has taken"), signals.map(({ name, at, value }) =>
        h("div", h("code", name), " ", h("small", when(at)), " ", value && h("code.muted", value))))),
    cutNote(signals.length, total),
  ];
}
