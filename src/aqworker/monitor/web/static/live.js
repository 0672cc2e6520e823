// Reading an answer that the server sends while it works. Aborting the request ends the work.

import { send } from "./api.js";

const LONGEST_SILENCE = 30_000;

/** Calls `onreport` with each state of the report. Resolves to the last, or to null if aborted. */
export async function follow(path, { signal, ...options }, onreport) {
  const silence = new AbortController();
  const watch = () => setTimeout(() => silence.abort(), LONGEST_SILENCE);
  let [report, unread, timer] = [{}, "", watch()];
  try {
    const response = await send(path, {
      ...options, headers: { Accept: "text/event-stream" }, signal: AbortSignal.any([signal, silence.signal]),
    });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    while (!report.ended) {
      const { value } = await reader.read().catch(() => ({}));
      if (value === undefined) throw new Error("the connection to the dashboard's server was lost");
      clearTimeout(timer);
      timer = watch();
      const events = (unread + value).split("\n\n");
      unread = events.pop();
      for (const event of events) report = { ...report, ...JSON.parse(event.slice("data:".length)) };
      if (events.length) onreport(report);
      if (report.error) throw new Error(report.error);
    }
    return report;
  } catch (error) {
    if (signal.aborted) return null;
    throw error;
  } finally {
    clearTimeout(timer);
  }
}
