import { get, post } from "../api.js";
import { h } from "../dom.js";
import { count, plural, relative } from "../format.js";
import {
  button, card, empty, filters, form, heading, href, link, notes, pager, searchBox, table,
} from "../parts.js";

const PAGE = 100;
const NEEDS_APP = "To run a declared schedule from here, name its app with -A when you start the dashboard.";

/** The job that this page last sent for each schedule, by the schedule's name. */
const sent = new Map();

const offsetOf = (query) => Math.max(0, Math.trunc(Number(query.offset)) || 0);

export const schedules = {
  every: 5,
  load: (query) => get("schedules/page", { q: query.q ?? "", offset: offsetOf(query), limit: PAGE }),
  draw(page, query, status) {
    const { q } = query;
    const offset = offsetOf(query);
    const at = (start) => href("schedules", { q, offset: start });
    const rows = page.schedules;
    const range = rows.length < page.total && rows.length ? `${count(offset + 1)} to ${count(offset + rows.length)} of ` : "";
    const needsApp = rows.some((row) => row.kind === "declared" && !row.can_run) && !status.read_only;
    return [
      heading("Schedules", h("span.muted", senders(page.schedulers))),
      page.warning && (page.total > 0 || Boolean(q)) && h("div.notice.warn", { role: "alert" }, h("span", withCode(page.warning))),
      filters(searchBox(q, (text) => location.replace(href("schedules", { q: text })), "Search by name")),
      card(`${range}${plural(page.total, "schedule")}`, [
        table(rows, [
          ["Name", nameCell, "stacked"],
          ["Kind", (row) => row.kind, "muted.optional"],
          ["Runs", (row) => row.runs, "wide.code.optional"],
          ["When", (row) => row.when.replace(` (${row.zone})`, ""), "code.optional"],
          ["Last", (row) => (row.last ? [dateIn(row.last), h("small", relative(row.last, status.now))] : "–"), "stacked.date.optional"],
          ["Next", (row) => nextCell(row, page, status), "stacked.date"],
          !status.read_only && ["", (row) => row.can_run && button("Run now", () => runNow(row)), "number"],
        ], nothing(page, q), (row) => `${row.kind} ${row.name}`),
        pager({
          newer: offset > 0 ? at(Math.max(0, Math.min(offset, page.total) - PAGE)) : null,
          older: offset + PAGE < page.total ? at(offset + PAGE) : null,
        }, ["Previous", "Next"]),
        notes([...page.notes.map(withCode), ...(needsApp ? [NEEDS_APP] : [])]),
      ]),
    ];
  },
};

const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));

const senders = (names) =>
  names.length > 0 && (names.length === 1 ? `Sent by ${names[0]}` : `Sent by ${count(names.length)} schedulers`);

const nameCell = ({ name, warning, can_run }) => [
  name,
  warning && h("small.warn", warning),
  can_run && sent.has(name) && h("small", link("Open the job that was sent", "task", { id: sent.get(name) })),
];

/** With nothing to send the tick, a countdown would be a false promise. */
function nextCell(row, page, status) {
  if (!row.next) return "–";
  const isUnsent = page.warning || row.warning;
  const outlook = isUnsent ? h("small.warn", "will not be sent") : h("small", relative(row.next, status.now));
  return [dateIn(row.next), " ", h("span.zone", row.zone), outlook];
}

/** The server has put the time in the schedule's zone, so only its offset has to be ignored. */
function dateIn(iso) {
  const style = { dateStyle: "medium", timeStyle: "medium", timeZone: "UTC" };
  return new Date(`${iso.slice(0, 19)}Z`).toLocaleString("en-GB", style);
}

function nothing({ total }, q) {
  if (total) return empty("This page is past the end", link("Go to the first page", "schedules", { q }));
  if (q) return empty("No schedule matches", "Every word must be part of its name.");
  return empty("No schedules", "Declare one with ", h("code", "app.schedule(…)"), ", or save one with ",
    h("code", "app.schedules.save(…)"), ". Without ", h("code", "-A"),
    ", the dashboard sees declared schedules only while a scheduler runs.");
}

const runNow = ({ name, runs }) => form(`Run ${name} now?`, {
  detail: `This sends ${runs} once. The schedule's regular runs stay as they are.`,
  verb: "Run",
  async submit() {
    const answer = await post("schedules/run", { name });
    if (answer.job) sent.set(name, answer.job);
    return answer;
  },
});
