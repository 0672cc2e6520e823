import { dead } from "./dead.js";
import { delayed } from "./delayed.js";
import { overview } from "./overview.js";
import { queue, queues } from "./queues.js";
import { schedules } from "./schedules.js";
import { task } from "./task.js";
import { tasks } from "./tasks.js";
import { worker, workers } from "./workers.js";
import { workflow } from "./workflow.js";

// A page has `load(query, last)` and `draw(data, query, status)`. It is loaded `every` so many
// seconds, or at once while its data `isPartial`. A page about one thing names its `section`.
export const PAGES = {
  overview, queues, queue, workers, worker, tasks, task, workflow, schedules, delayed, dead,
};

export const MENU = {
  overview: "Overview",
  queues: "Queues",
  workers: "Workers",
  tasks: "Tasks",
  schedules: "Schedules",
  delayed: "Delayed",
  dead: "Dead letters",
};
