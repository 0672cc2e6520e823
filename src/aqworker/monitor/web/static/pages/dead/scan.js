// The server's pass over the dead letters. It reads them all, so it is not repeated on a timer.

import { follow } from "../../live.js";
import { redraw, reload } from "../../parts.js";

const QUICK = 1500; // a pass that takes longer is repeated only on request
const LEAST_REST = 2000;
const LONGEST_REST = 60_000; // as many may have come as have gone

let current = null;

export const filtersOf = ({ queue = "", task = "", error = "", q = "", group = "" }) => ({ queue, task, error, q, group });

class Scan {
  found = null; // the latest report
  counted = null; // the latest report of a finished pass with these filters, on whichever page
  error = null;
  endedAt = null;
  isOutdated = false; // still drawn until the next pass reports, but no count to confirm
  #request = new AbortController();

  constructor(filters, question) {
    Object.assign(this, { filters, question, beganAt: Date.now() });
  }

  /** Resolves at the first report, or with `toTheEnd` at the last. The pass goes on by itself. */
  start(toTheEnd) {
    return new Promise((resolve, reject) => {
      const onreport = (report) => {
        this.found = report;
        if (report.ended) [this.counted, this.endedAt] = [report, Date.now()];
        // A slow pass shows its progress after all.
        if (!report.error && (!toTheEnd || Date.now() - this.beganAt > QUICK)) resolve();
        redraw();
      };
      follow(`dead/search?${this.question}`, { signal: this.#request.signal }, onreport).then(resolve, (error) => {
        this.error = error;
        reject(error);
        redraw();
      });
    });
  }

  stop() {
    this.#request.abort();
    redraw();
  }

  get isRunning() {
    return !(this.endedAt || this.error || this.#request.signal.aborted);
  }

  get isQuick() {
    return Boolean(this.endedAt) && this.endedAt - this.beganAt < QUICK;
  }

  isDue(total) {
    const rested = Date.now() - this.endedAt;
    return this.isQuick && rested > (total === this.found.scanned ? LONGEST_REST : LEAST_REST);
  }
}

/** Resolves to the scan for a query. `total` is the broker's count, or null to hold the page still. */
export async function scanFor(query, total) {
  const filters = new URLSearchParams(filtersOf(query)).toString();
  const question = `${filters}&${new URLSearchParams({ after: query.after ?? "", oldest: Boolean(query.oldest) })}`;
  const last = current;
  const isRepeat = last?.question === question;
  if (isRepeat && !(total !== null && last.isDue(total))) return last;
  last?.stop();
  const scan = current = new Scan(filters, question);
  if (last?.filters === filters) scan.counted = last.counted;
  await scan.start(isRepeat).catch((error) => {
    if (current === scan) current = null;
    throw error;
  });
  if (!scan.found) throw new Error("the search was stopped");
  return scan;
}

/** On RabbitMQ a pass keeps every other reader out. */
export const stopScan = () => current?.stop();

export function forgetScan() {
  if (current) current.isOutdated = true;
  stopScan();
  current = null;
}

export function scanAgain() {
  forgetScan();
  reload();
}
