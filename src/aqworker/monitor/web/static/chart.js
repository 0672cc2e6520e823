// A line chart over time. Its legend shows the point under the pointer, or else the latest.

import { h } from "./dom.js";
import { clock } from "./format.js";
import { card, redraw } from "./parts.js";

const HEIGHT = 100;
let pointed = null;

function point(index) {
  if (index === pointed) return;
  pointed = index;
  redraw();
}

function roundUp(most) {
  const power = 10 ** Math.floor(Math.log10(most));
  return power * [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= most * 0.999);
}

/** Split at the points that have no value, so that a gap is not drawn as a zero. */
function stretches(values) {
  const found = [[]];
  values.forEach((value, x) => (value == null ? found.push([]) : found.at(-1).push([x, value])));
  return found.filter((stretch) => stretch.length);
}

function draw(values, top, tone) {
  return stretches(values).map((stretch) => {
    const line = `M${stretch.map(([x, y]) => `${x},${HEIGHT * (1 - y / top)}`).join("L")}h0`;
    return [
      h(`path.area.${tone}`, { d: `${line}V${HEIGHT}H${stretch[0][0]}Z` }),
      h(`path.line.${tone}`, { d: line }),
    ];
  });
}

/** A line for a table's cell, on a scale of its own. */
export function sparkline(values, label, tone) {
  const frame = { viewBox: `0 0 ${Math.max(1, values.length - 1)} ${HEIGHT}`, preserveAspectRatio: "none" };
  return h("svg.sparkline", { ...frame, role: "img", "aria-label": label }, draw(values, Math.max(1, ...values), tone));
}

/** `series` maps a field of the points to `[label, tone]`. `least` is the lowest top of the scale. */
export function chart(title, points, series, format, least) {
  const lines = Object.entries(series).map(([field, [label, tone]]) =>
    ({ label, tone, values: points.map((each) => each[field]) }));
  const top = roundUp(Math.max(least, ...lines.flatMap((line) => line.values)));
  const last = points.length - 1;
  const onpointermove = ({ clientX, currentTarget }) => {
    const { left, width } = currentTarget.getBoundingClientRect();
    point(Math.min(last, Math.max(0, Math.round(((clientX - left) / width) * last))));
  };
  const frame = { viewBox: `0 0 ${last} ${HEIGHT}`, preserveAspectRatio: "none" };
  const plot = h("svg",
    { ...frame, role: "img", "aria-label": title, onpointermove, onpointerleave: () => point(null) },
    [0, HEIGHT / 2, HEIGHT].map((y) => h("line.grid", { x1: 0, x2: last, y1: y, y2: y })),
    lines.map(({ values, tone }) => draw(values, top, tone)),
    pointed !== null && h("line.pointer", { x1: pointed, x2: pointed, y1: 0, y2: HEIGHT }));
  const body = h("div.chart",
    h("div.scale", [format(top), format(top / 2), "0"].map((text) => h("span", text))),
    plot,
    h("div.times", [0, last >> 1, last].map((at) => h("span", clock(points[at].at)))));
  return card(title, body,
    pointed !== null && h("span.muted", clock(points[pointed].at)),
    lines.map(({ label, tone, values }) =>
      h("span.legend", h(`i.${tone}`), h("span", label), " ", h("b", format(values[pointed ?? last])))));
}
