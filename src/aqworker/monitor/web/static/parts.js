// The pieces that the pages are made of.

import { post } from "./api.js";
import { h } from "./dom.js";

export const href = (page, query = {}) => {
  const given = Object.entries(query).filter(([, value]) => value);
  return `#/${page}${given.length ? `?${new URLSearchParams(given)}` : ""}`;
};

export const link = (text, page, query) => h("a", { href: href(page, query) }, text);

export const badge = (word) => h(`span.badge.${word.toLowerCase()}`, word.toLowerCase());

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

/** A column is `[heading, cell of row, class]`. A row with a `key` is never reused for another. */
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

/** Ask a question, with a text box for each of `fields`. Resolves to their values, or to null. */
export function ask(question, { detail, fields = {}, verb = "Apply", tone = "primary" } = {}) {
  const dialog = document.getElementById("dialog");
  return new Promise((resolve) => {
    const onsubmit = (event) => {
      event.preventDefault();
      resolve(Object.fromEntries(new FormData(event.target)));
      dialog.close();
    };
    dialog.replaceChildren(h("form", { onsubmit },
      h("h2", question),
      detail && h("p", detail),
      Object.entries(fields).map(([name, { label, ...attributes }]) =>
        h("label", label, h("input", { name, autocomplete: "off", ...attributes }))),
      h("div.tools", button("Cancel", () => dialog.close()), h(`button.${tone}`, verb))));
    dialog.onclose = () => dialog.open || resolve(null);
    dialog.showModal();
  });
}

/** Carry out an action, say how it went, and have the page load again. */
export async function act(path, body) {
  const toast = await post(path, body).then(
    ({ ok }) => h("div.toast", ok),
    (error) => h("div.toast.bad", error.message),
  );
  document.getElementById("toasts").append(toast);
  setTimeout(() => toast.remove(), 8000);
  dispatchEvent(new Event("outdated"));
}
