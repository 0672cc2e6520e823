// Numbers and times, as people read them.

const NOTHING = "–";
// Made once: a table asks for hundreds of figures each second, and making a format is slow.
const WITH_DECIMALS = [0, 1, 2].map((maximumFractionDigits) => new Intl.NumberFormat("en", { maximumFractionDigits }));
const DATE_AND_TIME = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "medium" });

export const count = (number) => (number == null ? NOTHING : number.toLocaleString("en"));

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export function rate(number) {
  if (number == null) return NOTHING;
  return WITH_DECIMALS[number < 1 ? 2 : number < 100 ? 1 : 0].format(number);
}

export function duration(seconds) {
  if (seconds == null) return NOTHING;
  const units = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
  const [size, unit] = units.find(([each]) => seconds >= each) ?? [0.001, "ms"];
  return `${rate(Number((seconds / size).toPrecision(3)))} ${unit}`;
}

const dateOf = (moment) => new Date(typeof moment === "number" ? moment * 1000 : moment);

export const clock = (moment) => dateOf(moment).toLocaleTimeString("en-GB");

export function when(moment) {
  if (moment == null) return NOTHING;
  const date = dateOf(moment);
  if (date.toDateString() === new Date().toDateString()) return clock(moment);
  return Number.isNaN(date.getTime()) ? NOTHING : DATE_AND_TIME.format(date);
}

export function relative(moment, now) {
  if (moment == null) return NOTHING;
  const ahead = Math.round(dateOf(moment) / 1000 - now);
  if (ahead === 0) return "now";
  return ahead > 0 ? `in ${duration(ahead)}` : `${duration(-ahead)} ago`;
}

export function call({ args, kwargs }) {
  return [args, kwargs].filter((text) => text && text !== "()" && text !== "{}").join(" ");
}
