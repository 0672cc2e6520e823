// The job's id is in the address, so a reload reads the job's stream again from its start.
const id = new URLSearchParams(location.search).get("id");
const path = `documents/${encodeURIComponent(id)}`;
const element = (name) => document.getElementById(name);

async function post(url, body) {
  const headers = { "Content-Type": "application/json" };
  const response = await fetch(url, { method: "POST", headers, body: JSON.stringify(body) });
  if (!response.ok) throw new Error(`The server answered ${response.status} ${response.statusText}`);
  return response;
}

function showProblem(text) {
  element("problem").textContent = text;
}

function addNote(text) {
  element("notes").appendChild(document.createElement("li")).textContent = text;
}

function follow() {
  // After a lost connection, the browser reconnects by itself and sends Last-Event-ID.
  const source = new EventSource(`${path}/events`);
  const on = (name, handle) => source.addEventListener(name, ({ data }) => handle(JSON.parse(data)));

  on("token", ({ text, restarted }) => {
    if (restarted) element("summary").replaceChildren(); // the model has begun a new answer
    element("summary").append(text);
  });
  on("note", ({ text, asks_for_review }) => {
    addNote(text);
    element("review").hidden = !asks_for_review;
  });
  on("end", ({ verdict, file }) => {
    source.close();
    addNote(`Ended: ${verdict}`);
    element("review").hidden = true;
    if (file) Object.assign(element("published"), { href: `published/${file}`, hidden: false });
  });
  source.onopen = () => showProblem("");
  source.onerror = () => {
    const gaveUp = source.readyState === EventSource.CLOSED;
    showProblem(gaveUp ? "This document cannot be found." : "Reconnecting…");
  };
}

async function review(approved) {
  await post(`${path}/review`, { approved });
  element("review").hidden = true;
}

addEventListener("unhandledrejection", ({ reason }) => showProblem(reason.message));
element("approve").onclick = () => review(true);
element("reject").onclick = () => review(false);
element("submit").onsubmit = async (event) => {
  event.preventDefault();
  const response = await post("documents", { text: element("text").value });
  location.search = new URLSearchParams(await response.json());
};

if (id) {
  element("submit").hidden = true;
  element("job").hidden = false;
  follow();
}
