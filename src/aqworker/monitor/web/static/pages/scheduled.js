import { get } from "../api.js";
import { h } from "../dom.js";
import { call, relative, when } from "../format.js";
import { badge, button, card, empty, heading, link, table } from "../parts.js";
import { revoke } from "./tasks.js";

export const scheduled = {
  every: 5,
  load: () => Promise.all([get("schedules"), get("scheduled")]),
  draw: ([schedules, delayed], _, status) => [
    heading("Scheduled"),
    card("Schedules", table(schedules, [
      ["Name", (schedule) => schedule.name],
      ["Runs", (schedule) => schedule.runs, "wide.code"],
      ["When", (schedule) => schedule.when, "code"],
      ["Last", (schedule) => when(schedule.last), "number"],
      ["Next", (schedule) => relative(schedule.next, status.now), "number"],
    ], empty("No schedules", "Declare one with ", h("code", "app.schedule(…)"),
      ", and name the app with ", h("code", "-A"), " when you start the dashboard."))),
    card("Delayed tasks", table(delayed, [
      ["Due", (task) => when(task.eta)],
      ["", (task) => relative(task.eta, status.now), "muted"],
      ["Task", (task) => link(task.name, "task", { id: task.uuid })],
      ["Arguments", call, "wide.code"],
      ["Queue", (task) => task.queue],
      ["", (task) => (task.revoked
        ? badge("revoked")
        : !status.read_only && button("Revoke", () => revoke(task, false))), "number"],
    ], empty("No task is delayed", "Those with a countdown or an eta wait here, and so do retries."),
    (task) => task.uuid)),
  ],
};
