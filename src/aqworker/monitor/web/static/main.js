// The frame around the pages: routing, polling, the notices and signing in.

import { get, hasToken, setToken } from "./api.js";
import { h, morph } from "./dom.js";
import { count } from "./format.js";
import { dead } from "./pages/dead.js";
import { overview } from "./pages/overview.js";
import { scheduled } from "./pages/scheduled.js";
import { task, tasks } from "./pages/tasks.js";
import { worker, workers } from "./pages/workers.js";
import { button, card, empty, href } from "./parts.js";

// A page has `load(query)` and `draw(data, query, status)`, and is loaded `every` so many seconds.
const PAGES = { overview, workers, worker, tasks, task, scheduled, dead };
const MENU = {
  overview: "Overview", workers: "Workers", tasks: "Tasks", scheduled: "Scheduled", dead: "Dead letters",
};

let status = null;
let trouble = null; // with the dashboard's own server
let loaded = {};
let paused = false;
let loads = 0;

function route() {
  const [, wanted, query] = location.hash.match(/^#\/(\w+)\??(.*)/) ?? [];
  const name = Object.hasOwn(PAGES, wanted) ? wanted : "overview";
  return { name, page: PAGES[name], query: Object.fromEntries(new URLSearchParams(query)) };
}

async function loadStatus() {
  try {
    [status, trouble] = [await get("status"), null];
  } catch (error) {
    trouble = error;
  }
  draw();
}

async function loadPage() {
  const [{ name, page, query }, turn] = [route(), ++loads];
  const outcome = await page.load(query).then((data) => ({ data }), (error) => ({ error }));
  if (turn !== loads) return;
  // In an outage the last picture stays, under the notice.
  const kept = outcome.error?.status !== 404 && loaded.hash === location.hash ? loaded.data : undefined;
  loaded = { name, hash: location.hash, at: Date.now(), data: kept, ...outcome };
  draw();
}

async function poll(step) {
  for (;;) {
    if (!document.hidden && trouble?.status !== 401) await step();
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}

function isDue() {
  // A row must not move away from under the pointer that is about to click it.
  const isAiming = document.querySelector("tr[data-key] :is(a, button):hover");
  const age = (Date.now() - (loaded.at ?? 0)) / 1000;
  return !paused && !isAiming && age > (route().page.every ?? 1) - 0.5;
}

function draw() {
  const content = trouble?.status === 401 ? signIn() : [sidebar(), main()];
  morph(document.getElementById("app"), h("div", { id: "app" }, content));
  document.title = `${status?.problem ? "⚠ " : ""}${status?.app ?? "aqworker"} · aqworker`;
}

function sidebar() {
  const { name, page } = route();
  const counts = status && {
    workers: status.workers,
    dead: status.queues.reduce((sum, queue) => sum + queue.dead, 0),
  };
  const togglePause = () => { paused = !paused; draw(); };
  return h("aside",
    h("div.brand", h("img", { src: "icon.svg", alt: "" }), h("div", h("b", "aqworker"), h("small", status?.app))),
    h("nav", Object.entries(MENU).map(([target, label]) =>
      h("a", { href: href(target), "aria-current": target === (page.section ?? name) && "page" },
        label, counts?.[target] > 0 && h("small", count(counts[target]))))),
    h("footer",
      status?.read_only && h("span.badge", "read-only"),
      h("small", h(`i.${trouble || status?.problem ? "bad" : "good"}`), status?.broker),
      h("div.tools", button(paused ? "Resume" : "Pause", togglePause, paused && "primary"), button("Theme", switchTheme))));
}

function main() {
  const { name, page, query } = route();
  const notice = (tone, title, text) => h(`div.notice.${tone}`, { role: "alert" }, h("b", title), " ", text);
  let body = null;
  if (status && loaded.name === name) {
    body = loaded.data
      ? page.draw(loaded.data, query, status)
      : card(null, empty(loaded.error.status === 404 ? "Not found" : "This cannot be shown", loaded.error.message));
  }
  return h("main",
    h("div.notices",
      trouble && notice("bad", "The dashboard is away.", `What you see may be old: ${trouble.message}.`),
      !trouble && status?.problem && notice("bad", "The broker is away.", `What you see may be old: ${status.problem}.`),
      status?.dropped > 0 && notice("warn", `${count(status.dropped)} events were dropped.`, "The counts here are too low by some of them.")),
    h("div.page", { "data-key": name }, body));
}

function signIn() {
  const onsubmit = (event) => {
    event.preventDefault();
    setToken(new FormData(event.target).get("token"));
    loadStatus();
    loadPage();
  };
  return h("form.card.sign-in", { onsubmit },
    h("div.brand", h("img", { src: "icon.svg", alt: "" }), h("b", "aqworker")),
    h("label", "Token", h("input", { name: "token", type: "password", required: true, autofocus: true })),
    hasToken() && h("p.bad", "That token is wrong."),
    h("button.primary", "Sign in"));
}

function switchTheme() {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  localStorage.setItem("aqworker-theme", root.dataset.theme);
}

document.documentElement.dataset.theme = localStorage.getItem("aqworker-theme") ?? "";
addEventListener("redraw", draw);
addEventListener("outdated", loadPage);
addEventListener("hashchange", () => { scrollTo(0, 0); loadPage(); });
poll(loadStatus);
poll(() => isDue() && loadPage());
