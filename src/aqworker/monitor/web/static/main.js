// The frame around the pages: routing, polling, the sidebar and the notices.

import { forgetToken, get, hasToken } from "./api.js";
import { h, morph } from "./dom.js";
import { clock, count } from "./format.js";
import { MENU, PAGES } from "./pages/index.js";
import { button, card, clearFilters, dismiss, empty, href, link, scrollToTop } from "./parts.js";
import { signInForm } from "./signin.js";

const SLOW_LOAD = 2000;

let status = null;
let trouble = null; // with the dashboard's own server
let loaded = {}; // the page's last load: its name, hash, time, and data or error
let loading = null; // the load that is under way
let isSignedOut = false;
let frozen = null; // the status that the page keeps while the view is frozen
let isAiming = false;
let dismissed = new Set(); // titles of notices

function route() {
  const [, wanted, query] = location.hash.match(/^#\/(\w+)\??(.*)/) ?? [];
  const name = Object.hasOwn(PAGES, wanted) ? wanted : "overview";
  return { name, page: PAGES[name], query: Object.fromEntries(new URLSearchParams(query)) };
}

const subjectOf = (query) => query.id ?? query.name;

async function loadStatus() {
  const hadToken = hasToken();
  try {
    const answer = await get("status");
    if (!isSignedOut) [status, trouble] = [answer, null];
  } catch (error) {
    if (error.status !== 401) trouble = error;
    else if (!isSignedOut) signOut(hadToken && "The token has changed since you signed in.");
  }
  draw();
}

/** One load runs at a time. One that is asked for meanwhile follows it, unless the route changed. */
async function loadPage() {
  const [{ name, page, query }, { hash }] = [route(), location];
  if (isSignedOut) return;
  if (loading?.hash === hash) return void (loading.isOutdated = true);
  const load = loading = { hash, began: Date.now() };
  const before = loaded.hash === hash ? loaded.data : undefined;
  const outcome = await page.load(query, before).then((data) => ({ data }), (error) => ({ error }));
  if (load !== loading) return;
  loading = null;
  frozen &&= status;
  // In an outage the last picture stays, under a notice.
  const kept = outcome.error?.status === 404 ? undefined : before;
  const earlier = loaded.name === name ? loaded.data ?? loaded.earlier : undefined;
  const at = outcome.error && kept ? loaded.at : Date.now();
  loaded = { name, hash, subject: subjectOf(query), at, triedAt: Date.now(), data: kept, earlier, ...outcome };
  draw();
  if (load.isOutdated || (outcome.data && page.isPartial?.(outcome.data))) loadPage();
}

async function poll(step) {
  for (;;) {
    if (!document.hidden && !isSignedOut) await step().catch(reportError);
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}

async function refreshPage() {
  const age = (Date.now() - (loaded.triedAt ?? 0)) / 1000;
  if (!frozen && !isAiming && !loading && age > (route().page.every ?? 1) - 0.5) loadPage();
}

/** A row must not move away from under the pointer that is about to click it. */
function aim({ type, target, pointerType }) {
  const isOnControl = Boolean(target.closest?.("tr[data-key] :is(a, button, input)"));
  // Neither a finger nor a row that comes to lie under a resting pointer is a sign of aiming.
  const aims = pointerType === "mouse" && isOnControl && (type === "pointermove" || isAiming);
  if (aims === isAiming) return;
  isAiming = aims;
  draw();
}

function toggleFreeze() {
  frozen = frozen ? null : status;
  draw();
  if (!frozen) loadPage();
}

function signOut(reason) {
  forgetToken();
  [isSignedOut, status, trouble, loaded, loading, frozen] = [true, null, null, {}, null, null];
  const form = signInForm(reason, (answer) => {
    [isSignedOut, status] = [false, answer];
    draw();
    loadPage();
  });
  document.getElementById("dialog").close();
  for (const id of ["notices", "toasts", "dialog"]) document.getElementById(id).replaceChildren();
  document.getElementById("app").replaceChildren(form);
  document.title = "Sign in · aqworker";
  form.elements.token.focus();
}

function draw() {
  if (isSignedOut) return;
  morph(document.getElementById("notices"), h("div", { id: "notices" }, notices()));
  morph(document.getElementById("app"), h("div", { id: "app" }, sidebar(), main(), standstill()));
  document.title = `${status?.problem ? "⚠ " : ""}${status?.app ?? "aqworker"} · aqworker`;
}

function sidebar() {
  const { name, page } = route();
  const counts = status && {
    workers: status.workers,
    dead: status.queues.reduce((sum, queue) => sum + queue.dead, 0),
  };
  return h("aside",
    h("div.brand", h("img", { src: "icon.svg", alt: "" }), h("div", h("b", "aqworker"), h("small", status?.app))),
    h("nav", Object.entries(MENU).map(([target, label]) =>
      h("a", { href: href(target), "aria-current": target === (page.section ?? name) && "page" },
        label, counts?.[target] > 0 && h("small", count(counts[target]))))),
    h("footer",
      status?.read_only && h("span.badge", "read-only"),
      h("small", h(`i.${trouble || status?.problem ? "bad" : "good"}`), status?.broker),
      h("div.tools",
        button(frozen ? "Unfreeze" : "Freeze view", toggleFreeze, frozen && "primary"),
        button("Theme", switchTheme),
        hasToken() && button("Sign out", () => signOut()))));
}

function notices() {
  const old = (cause) => `What you see may be old: ${cause}.`;
  const [away] = [
    trouble && ["bad", "The dashboard is away.", old(trouble.message)],
    status?.problem && ["bad", "The broker is away.", old(status.problem)],
    loaded.data && loaded.error && ["bad", "This page cannot be refreshed.", old(loaded.error.message)],
  ].filter(Boolean);
  const current = [
    away,
    status?.dropped > 0 && ["warn", "Events were dropped.", `The counts here may be too low by up to ${count(status.dropped)}.`],
  ].filter(Boolean);
  dismissed = new Set(current.map(([, title]) => title).filter((title) => dismissed.has(title)));
  const notice = ([tone, title, text]) => h(`div.notice.${tone}`, { role: "alert" },
    h("span", h("b", title), " ", text), dismiss(() => { dismissed.add(title); draw(); }));
  return [
    current.filter(([, title]) => !dismissed.has(title)).map(notice),
    frozen && h("div.notice.accent",
      h("span", h("b", `This view is frozen at ${clock((loaded.at ?? Date.now()) / 1000)}.`), " Workers and queues carry on."),
      button("Go live", toggleFreeze)),
  ];
}

/** Why the page stands still. It floats, as a notice would push the rows from under the pointer. */
function standstill() {
  if (loading && Date.now() - loading.began > SLOW_LOAD) return h("div.standstill", "Loading…");
  return isAiming && !frozen && h("div.standstill", "Held still while you point at a row");
}

function main() {
  const { name, page, query } = route();
  const isBehind = loaded.hash !== location.hash;
  // A page stays while its filters change, but one job or worker must not stand in for another.
  const isReady = status && loaded.name === name && (!page.section || loaded.subject === subjectOf(query));
  const body = isReady && (loaded.data ? page.draw(loaded.data, query, frozen ?? status) : refusal());
  return h("main", h("div.page", { "data-key": name, "aria-busy": isBehind && "true" }, body));
}

/** A load that failed. A list keeps its controls, so that what was asked for can be put right. */
function refusal() {
  const [{ name, page, query }, { error, earlier }] = [route(), loaded];
  const parts = earlier && !page.section ? page.draw(earlier, query, status).flat(Infinity) : [];
  return [
    parts.filter((part) => part?.matches?.(".title, .filters")),
    card(null, empty(error.status === 404 ? "Not found" : "This cannot be shown", error.message, h("br"),
      Object.keys(query).length > 0 && (page.section ? link(`Back to ${MENU[page.section]}`, page.section) : clearFilters(name)))),
  ];
}

function navigate() {
  if (route().name !== loaded.name) document.getElementById("toasts").querySelector(".bad")?.remove();
  isAiming = false;
  scrollToTop();
  loadPage();
  draw();
}

function switchTheme() {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  localStorage.setItem("aqworker-theme", root.dataset.theme);
}

document.documentElement.dataset.theme = localStorage.getItem("aqworker-theme") ?? "";
document.documentElement.addEventListener("pointerleave", aim);
addEventListener("pointerover", aim);
addEventListener("pointermove", aim);
addEventListener("redraw", draw);
addEventListener("outdated", loadPage);
addEventListener("hashchange", navigate);
poll(loadStatus);
poll(refreshPage);
