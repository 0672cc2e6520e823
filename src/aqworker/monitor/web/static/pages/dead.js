import { h } from "../dom.js";
import { call, clock, count, when } from "../format.js";
import {
  button, card, clearFilters, empty, filters, heading, href, link, nameFilter, notes, pager, redraw,
  searchBox, select, table, taskName,
} from "../parts.js";
import { actionButtons, actionCard, isActing, letters } from "./dead/bulk.js";
import { forgetLetter, letterCard } from "./dead/letter.js";
import { filtersOf, forgetScan, scanAgain, scanFor } from "./dead/scan.js";

const FEW_GROUPS = 5;
const UNREADABLE = "(unreadable)";

let selected = new Set(); // keys of letters on the page
let showsAllGroups = false;
let tasks = []; // for the filter, from the last count that was not narrowed to one of them
let total = null; // the broker's count of the letters in the chosen queues

const isHeldStill = (query) => selected.size > 0 || Boolean(query.id) || isActing();

export const dead = {
  load: (query) => scanFor(query, isHeldStill(query) ? null : total),
  draw(scan, query, status) {
    const summary = scan.counted ?? scan.found;
    const counts = status.queues.filter(({ name }) => !query.queue || name === query.queue);
    total = counts.reduce((sum, queue) => sum + queue.dead, 0);
    const buttons = (options) => !status.read_only && actionButtons(options);
    /** Only a finished count can be confirmed. */
    const matching = (more) => scan.counted && !scan.isOutdated && { matching: { ...filtersOf(query), ...more, as_of: summary.as_of } };
    return [
      heading("Dead letters", scanState(scan, query)),
      controls(query, status, summary),
      actionCard(),
      query.id && openLetter(scan.found, query, buttons),
      summary.groups.length > 0 && groupsCard(scan, query, buttons, matching),
      lettersCard(scan, query, buttons, matching),
    ];
  },
};

addEventListener("hashchange", () => {
  forgetLetter();
  if (location.hash.match(/^#\/dead\b/)) return;
  selected.clear();
  forgetScan();
});

const isFiltered = (query) => Object.values(filtersOf(query)).some((value) => value.trim());
const narrowed = (query, changes) => href("dead", { ...filtersOf(query), oldest: query.oldest, ...changes });

function controls(query, status, { groups }) {
  const { queue, task, error, q, group } = filtersOf(query);
  const set = (name) => (value) => location.replace(narrowed(query, { [name]: value }));
  if (!task && !group) tasks = groups.map((each) => each.task);
  const queues = status.queues.filter((each) => each.dead).map((each) => each.name);
  const errorBox = searchBox(error, set("error"), "Error contains");
  errorBox.dataset.key = errorBox.firstChild.ariaLabel = "Error";
  return filters(
    searchBox(q, set("q"), "Search ids, names, arguments, errors"),
    errorBox,
    nameFilter("Task", tasks, task, set("task")),
    nameFilter("Queue", queues, queue, set("queue")),
    select("Order", [["Newest first", ""], ["Oldest first", "1"]], query.oldest ? "1" : "", set("oldest")),
    isFiltered(query) && clearFilters("dead"));
}

/** Why the page may be partial or old. It is in the heading, where it moves no row as it goes. */
function scanState(scan, query) {
  const { scanned, reads_from } = scan.found;
  const notice = (tone, text, tool) => [h(`span.${tone}`, { role: "status" }, text), tool];
  const share = `${count(scanned)} of about ${letters(Math.max(total, scanned))}`;
  if (scan.isRunning) {
    const isUpstream = reads_from === "oldest" && !query.oldest;
    return notice("accent", [
      `Read ${share}. `,
      scan.counted ? "The counts are from the pass before." : "The counts are partial.",
      isUpstream && " On this broker the newest come last.",
    ], button("Stop", () => scan.stop()));
  }
  if (isActing()) return h("span.muted", "The list is read again when the action ends.");
  const again = button("Refresh", scanAgain);
  if (scan.error) return notice("bad", `The reading failed after ${share}: ${scan.error.message}`, again);
  if (!scan.endedAt) return notice("warn", `Stopped after ${share}, so this is not all.`, again);
  const asOf = `This is as of ${clock(scan.beganAt / 1000)}.`;
  if (total === scanned) return !scan.isQuick && notice("muted", asOf, again);
  const change = `There were ${count(scanned)}, and now there are ${letters(total)}.`;
  return (!scan.isQuick || isHeldStill(query)) && notice("warn", `${asOf} ${change}`, again);
}

function openLetter(found, query, buttons) {
  const back = { ...query, id: null };
  const tools = ({ key, queue, id, task, args }) => buttons({
    total: 1,
    body: { letters: [{ key, queue }] },
    about: [task, " ", h("code", id)],
    kinds: args === null ? ["discard"] : undefined,
    onstart: () => location.replace(href("dead", back)),
  });
  const listed = found.letters.find((letter) => letter.key === query.id);
  return h("div", { "data-key": "letter" }, letterCard(query.id, listed, tools, link("Close", "dead", back)));
}

function groupsCard(scan, query, buttons, matching) {
  const { groups, ungrouped } = scan.counted ?? scan.found;
  const toggle = () => { showsAllGroups = !showsAllGroups; redraw(); };
  const tools = (group) => buttons({
    total: group.count,
    body: matching({ group: group.id }),
    about: [group.task ?? UNREADABLE, h("br"), h("code", group.error)],
  });
  return h("div.dead-groups", { "data-key": "groups" }, card("By task and error", [
    table(showsAllGroups ? groups : groups.slice(0, FEW_GROUPS), [
      ["Letters", (group) => h("b", count(group.count), !scan.counted && "+"), "number"],
      ["Task", (group) => taskName(group.task ?? UNREADABLE)],
      ["Error", (group) => h("a", { href: narrowed(query, { group: group.id }), title: group.error }, group.error), "wide.code.dead-error"],
      ["First", (group) => when(group.first_died), "muted.optional"],
      ["Last", (group) => when(group.last_died), "muted.optional"],
      ["", (group) => h("div.tools", tools(group))],
    ], null, (group) => group.id),
    notes(ungrouped > 0 && [`Beyond the ${count(groups.length)} groups, there are ${letters(ungrouped)} with other errors. Search or filter to group those.`]),
  ],
  query.group && h("a", { href: narrowed(query, { group: null }) }, "All groups"),
  groups.length > FEW_GROUPS && button(showsAllGroups ? "Show fewer" : `Show all ${count(groups.length)} groups`, toggle)));
}

function lettersCard(scan, query, buttons, matching) {
  const { letters: rows, offset, next, previous } = scan.found;
  const { matched } = scan.counted ?? scan.found;
  const chosen = rows.filter(({ key }) => selected.has(key));
  selected = new Set(chosen.map(({ key }) => key));
  const tools = chosen.length
    ? buttons({
      total: chosen.length,
      label: ` ${count(chosen.length)} selected`,
      body: { letters: chosen.map(({ key, queue }) => ({ key, queue })) },
      onstart: () => selected.clear(),
    })
    : buttons({ total: matched, label: scan.counted ? ` all ${count(matched)}` : " all", body: matching(), about: described(query, scan) });
  const span = rows.length < matched && rows.length > 0 && `${count(offset + 1)} to ${count(offset + rows.length)} of `;
  const title = `${span || ""}${scan.counted ? "" : "at least "}${letters(matched)}`;
  const to = (after) => after !== null && narrowed(query, { after });
  return h("div.dead-letters", { "data-key": "letters" }, card(matched > 0 && title, [
    table(rows, [
      tools && [checkbox("Select the page", rows), (letter) => checkbox("Select", [letter])],
      ["Died", (letter) => when(letter.died), "muted.optional"],
      ["Task", (letter) => link(taskName(letter.task ?? UNREADABLE), "dead", { ...query, id: letter.key })],
      ["Queue", (letter) => letter.queue, "optional"],
      ["Arguments", call, "half.code"],
      ["Error", (letter) => letter.exception, "half.code.dead-error"],
    ], nothing(scan, query), (letter) => letter.key),
    pager({ newer: to(previous), older: to(next) }, query.oldest ? ["Older", "Newer"] : undefined),
  ], tools));
}

function checkbox(label, rows) {
  const ticked = rows.filter(({ key }) => selected.has(key)).length;
  const onchange = ({ target }) => {
    rows.forEach(({ key }) => (target.checked ? selected.add(key) : selected.delete(key)));
    redraw();
  };
  const box = h("input", { type: "checkbox", "aria-label": label, checked: ticked === rows.length, onchange });
  return Object.assign(box, { indeterminate: ticked > 0 && ticked < rows.length });
}

function described(query, { found }) {
  const { queue, task, error, q, group } = filtersOf(query);
  const terms = [
    queue ? `in the queue ${queue}` : "in every queue",
    task && `of the task ${task}`,
    group && `in the group “${found.groups[0]?.error}”`,
    error && `with “${error}” in the error`,
    q && `that match “${q}”`,
  ];
  return `All ${terms.filter(Boolean).join(", ")}.`;
}

function nothing(scan, query) {
  if (!scan.endedAt) return empty(scan.isRunning ? "Searching…" : "Nothing was found so far");
  if (scan.found.matched > 0) return empty("No letters are left on this page");
  if (isFiltered(query)) return empty("No dead letter matches", "Hidden arguments and secrets are not searched.");
  return empty("No dead letters", "A task that cannot run, or fails for the last time, is kept here.");
}
