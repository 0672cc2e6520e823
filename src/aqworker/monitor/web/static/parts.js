// The pieces that the pages are made of.

import { post } from "./api.js";
import { h } from "./dom.js";
import { clock, count } from "./format.js";

const LONGEST_SEARCH = 500;
const TYPING_PAUSE = 250;
const SUCCESS_SHOWN_FOR = 8000;

/** Have the frame draw the page again from the data that it has, or load the data again first. */
export const redraw = () => dispatchEvent(new Event("redraw"));
export const reload = () => dispatchEvent(new Event("outdated"));

export const scrollToTop = () => document.querySelectorAll("#app, main").forEach((each) => each.scrollTo(0, 0));

export const href = (page, query = {}) => {
  const given = Object.entries(query).filter(([, value]) => value);
  return `#/${page}${given.length ? `?${new URLSearchParams(given)}` : ""}`;
};

export const link = (text, page, query) => h("a", { href: href(page, query) }, text);

export const badge = (word) => h(`span.badge.${word.replaceAll(" ", "-")}`, word);

/** A dotted name. Where there is no room for all of it, the module gives way to the function. */
export function taskName(name) {
  const at = name.lastIndexOf(".") + 1;
  const words = name.slice(at).split(/(?<=_)/).map((word, index) => [index > 0 && h("wbr"), word]);
  return h("span.task-name", { title: name, "aria-label": name }, at > 0 && h("span.module", name.slice(0, at)), words);
}

export const queueName = (name, paused) => (paused ? [name, " ", badge("paused")] : name);

export const heading = (title, ...tools) => h("header.title", h("h1", title), h("div.tools", tools));

export const card = (title, body, ...tools) =>
  h("section.card", title && h("header", h("h2", title), h("div.tools", tools)), body);

export const empty = (title, ...advice) => h("div.empty", h("strong", title), h("p", advice));

export const tile = (label, value, tone) =>
  h("div.tile", h("span", label), h(tone ? `strong.${tone}` : "strong", value));

export const facts = (entries) =>
  h("dl", Object.entries(entries).map(([name, value]) => value && [h("dt", name), h("dd", value)]));

export const choices = (options, current, target) =>
  h("div.choices", Object.entries(options).map(([label, value]) =>
    h("a", { href: target(value), "aria-current": value === current && "true" }, label)));

export function progress({ done, total, message }) {
  const text = `${done}${total == null ? "" : ` of ${total}`} ${message ?? ""}`;
  return h("span.progress", total > 0 && h("progress", { value: done, max: total }), text);
}

/**
 * A column is `[heading, cell of row, classes]`, and a phone leaves out those that are "optional".
 * A row with a `key` is never reused for another.
 */
export function table(rows, columns, whenEmpty, key = () => null) {
  if (!rows.length) return whenEmpty;
  const shown = columns.filter(Boolean);
  const cell = (tag, kind, content) => h(kind ? `${tag}.${kind}` : tag, content ?? "");
  return h("div.scroll", h("table",
    h("thead", h("tr", shown.map(([title, , kind]) => cell("th", kind, title)))),
    h("tbody", rows.map((row) => h("tr", { "data-key": key(row) },
      shown.map(([, content, kind]) => cell("td", kind, content(row))))))));
}

export const button = (label, onclick, tone) =>
  h(tone ? `button.${tone}` : "button", { type: "button", onclick }, label);

/** A row of controls. Like the heading, it stays on the page when what it asks for is refused. */
export const filters = (...controls) => h("div.filters", { "data-key": "filters" }, controls);

/** Each option is `[text, value]`. */
export const select = (label, options, current, onchange) =>
  h("select", { "aria-label": label, onchange: ({ target }) => onchange(target.value) },
    options.map(([text, value]) => h("option", { value, selected: value === current }, text)));

/** Choose one of the queues or tasks, or all. The current name is offered even if it is unknown. */
export function nameFilter(label, names, current, onchange) {
  const known = [...new Set([...names, current])].filter(Boolean).sort();
  return select(label, [[`All ${label.toLowerCase()}s`, ""], ...known.map((name) => [name, name])], current ?? "", onchange);
}

export const clearFilters = (page) => link("Clear the filters", page);

/** Under the filters, while a search goes on in slices. */
export const searching = (...reach) => h("p.searching", h("progress"), h("span", "The search goes on. ", reach));

export const searchedAt = (moment, again) => h("p.searching",
  h("span", `This is the list as of ${clock(moment)}. A long search is not repeated by itself.`),
  button("Search again", again));

let typing;

/** Calls `onchange(text)` once the typing pauses. */
export function searchBox(value, onchange, placeholder = "Search") {
  const submit = ({ target }) => {
    clearTimeout(typing);
    if (target.isConnected && target.value !== target.defaultValue) onchange(target.value);
  };
  const oninput = ({ target }) => {
    clearTimeout(typing);
    typing = setTimeout(() => target.onchange({ target }), TYPING_PAUSE);
  };
  const attributes = { type: "search", "aria-label": "Search", maxlength: LONGEST_SEARCH, placeholder };
  return h("div.search", { "data-key": "search" },
    h("input", { ...attributes, value, oninput, onchange: submit }),
    value?.length >= LONGEST_SEARCH && h("small.warn", `A search takes at most ${LONGEST_SEARCH} characters.`));
}

/** Links to the pages on either side, each an href or null. */
export function pager({ newer, older }, [back, forth] = ["Newer", "Older"]) {
  const side = (text, target) => (target ? h("a", { href: target }, text) : h("span.muted", text));
  return Boolean(newer || older) && h("div.pager", side(`← ${back}`, newer), side(`${forth} →`, older));
}

/** Says that a list is cut, if it is. */
export const cutNote = (shown, total, advice = "") =>
  total > shown && h("p.note", `Showing ${count(shown)} of ${count(total)}. `, advice);

export const notes = (sentences) =>
  sentences?.length > 0 && h("div.notes", sentences.map((sentence) => h("p.note", sentence)));

export const dismiss = (onclick) =>
  h("button.dismiss", { type: "button", "aria-label": "Dismiss", onclick }, "×");

/** Say how something went, in place of the last toast of that tone. Only good news goes by itself. */
function toast(text, tone = "good") {
  const shelf = document.getElementById("toasts");
  const element = h(`div.toast.${tone}`, h("span", text), dismiss(() => element.remove()));
  shelf.querySelectorAll(`.good, .${tone}`).forEach((earlier) => earlier.remove());
  shelf.append(element);
  if (tone === "good") setTimeout(() => element.remove(), SUCCESS_SHOWN_FOR);
}

function field([name, { label, multiline, value, ...attributes }]) {
  const common = { name, autocomplete: "off", ...attributes };
  return h("label", label, multiline ? h("textarea", { rows: 4, ...common }, value) : h("input", { value, ...common }));
}

/**
 * Ask a question in a dialog, with a box for each of `fields`, and give their values to `submit`.
 * If that throws, the dialog shows the error and keeps what was typed. If it returns `{ok}`, that
 * becomes a toast. Resolves to what `submit` returned, or to null if the dialog was cancelled.
 */
export function form(question, { detail, fields = {}, verb = "Apply", tone = "primary", submit }) {
  const dialog = document.getElementById("dialog");
  const [refusal, confirm] = [h("p.refusal", { role: "alert" }), h(`button.${tone}`, verb)];
  const isOpen = () => dialog.open && dialog.contains(confirm);
  return new Promise((resolve) => {
    const onsubmit = async (event) => {
      event.preventDefault();
      refusal.textContent = "";
      confirm.disabled = true;
      try {
        const answer = await submit(Object.fromEntries(new FormData(event.target)));
        if (answer?.ok) toast(answer.ok);
        resolve(answer);
        if (isOpen()) dialog.close();
      } catch (error) {
        if (isOpen()) refusal.textContent = error.message;
        else toast(error.message, "bad");
      }
      confirm.disabled = false;
      reload();
    };
    dialog.replaceChildren(h("form", { onsubmit },
      h("h2", question),
      detail && h("p", detail),
      Object.entries(fields).map(field),
      refusal,
      h("div.tools", button("Cancel", () => dialog.close()), confirm)));
    dialog.onclose = () => dialog.open || resolve(null);
    dialog.showModal();
  });
}

export const confirmAndPost = (question, options, path, body) =>
  form(question, { ...options, submit: () => post(path, body) });
