// Numbers and times, as people read them.

const NOTHING = "–";

export const count = (number) => (number == null ? NOTHING : number.toLocaleString("en"));

export function rate(number) {
  if (number == null) return NOTHING;
  const maximumFractionDigits = number < 1 ? 2 : number < 100 ? 1 : 0;
  return number.toLocaleString("en", { maximumFractionDigits });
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
  return date.toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "medium" });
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
