// The curves, with their values at the round that the reader points to.

import { html, svg } from "./elements.js";

export function number(value) {
  const isLong = value && (Math.abs(value) < 1e-4 || Math.abs(value) >= 1e6);
  const notation = isLong ? "scientific" : "standard";
  return value.toLocaleString("en", { maximumSignificantDigits: 3, notation });
}
export const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;
export function bytes(size) {
  const power = Math.min(Math.floor(Math.log10(Math.max(size, 1)) / 3), 4);
  return `${number(size / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

// A figure's title, its format, and the columns that may hold it. The first speaks for it.
export function figure(state, name) {
  const holdout = state.pooled.includes(name) ? "all holdouts pooled" : "clients' holdouts";
  const sources = { test: "test set", holdout, train: "training" };
  return [
    state.titles[state.figures.indexOf(name)],
    state.shares.includes(name) ? percent : number,
    Object.fromEntries(Object.entries(sources).map(([from, text]) => [`${from}_${name}`, text])),
  ];
}

const CHARTS = [
  ["Traffic in a round", bytes, { bytes_up: "to the server", bytes_down: "to the clients" }],
  ["Privacy spent", number, { epsilon: "epsilon" }],
];
const LOOKS = ["first", "second", "third"];
const LEFT = 62; // of the plot, in a picture that is 360 wide
const WIDTH = 290;

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value || 1));
  return unit * ([1, 2, 4, 6, 8].find((multiple) => multiple * unit >= value) ?? 10);
}

function chart(state, pointer, title, format, names) {
  // Round 0 is the untrained model, for which nothing has travelled.
  const known = state.points.filter((point) => point.round || format !== bytes);
  const series = Object.keys(names)
    .map((column) => [column, known.filter((point) => column in point)])
    .filter(([, points]) => points.length);
  if (!series.length) return [];
  const [key] = Object.keys(names); // A user's figure may have the title of another chart.
  const values = series.flatMap(([column, points]) => points.map((p) => p[column]));
  const [lowest, highest] = [Math.min(...values), Math.max(...values, format === bytes ? 4 : 0)];
  const top = format === percent && highest <= 1 ? 1 : lowest < 0 && !highest ? 0 : roundUp(highest);
  const bottom = lowest < 0 ? -roundUp(-lowest) : 0; // A user's own loss may be negative.
  // A run that is meant to go on for very long would leave its curve in a corner.
  const end = Math.min(state.rounds, Math.max(50, roundUp(state.round)));
  const x = (round) => LEFT + (WIDTH * round) / end;
  const y = (value) => 150 - 140 * Math.min(Math.max((value - bottom) / (top - bottom), 0), 1);

  const parts = [0, 1, 2, 3, 4].flatMap((step) => {
    const value = bottom + ((top - bottom) * step) / 4;
    return [
      svg("line", { x1: x(0), x2: x(end), y1: y(value), y2: y(value) }),
      svg("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, format(value)),
    ];
  });
  parts.push(svg("text", { x: x(0), y: 167 }, "0"));
  parts.push(svg("text", { x: x(end), y: 167, "text-anchor": "end" }, `round ${end}`));
  const legend = series.map(([column, points], index) => {
    const look = { class: LOOKS[index] };
    const line = (side) =>
      points.map((p) => `${x(p.round)},${y(p[column] + side * (p[`${column}_std`] ?? 0))}`);
    const last = points.at(-1);
    parts.push(
      svg("polygon", { ...look, points: [...line(1), ...line(-1).reverse()].join(" ") }),
      svg("polyline", { ...look, points: line(0).join(" "), "data-column": column }),
      svg("circle", { ...look, cx: x(last.round), cy: y(last[column]), r: index ? 2.5 : 4.5 }),
    );
    const caveat = column === "epsilon" && state.seeded ? ", seeded: no guarantee" : "";
    return html("li", {}, html("i", look), names[column] + caveat);
  });

  const drawn = known.filter((point) => series.some(([column]) => column in point));
  const told = (point) => [
    `round ${point.round}`,
    ...series.filter(([c]) => c in point).map(([c]) => `${names[c]}: ${format(point[c], 1)}`),
  ];
  const box = [];
  if (pointer?.key === key) {
    const distance = (point) => Math.abs(x(point.round) - pointer.x);
    const nearest = drawn.reduce((a, b) => (distance(b) < distance(a) ? b : a));
    const at = x(nearest.round);
    parts.push(svg("line", { class: "cursor", x1: at, x2: at, y1: y(top), y2: y(bottom) }));
    const side = at < LEFT + WIDTH / 2 ? "values right" : "values";
    box.push(html("div", { class: side }, told(nearest).map((text) => html("div", {}, text))));
  }
  const label = `${title}, ${told(drawn.at(-1)).join(", ")}`;
  return html(
    "section", { "data-key": key },
    html("h2", {}, title),
    svg("svg", { viewBox: "0 0 360 172", role: "img", "aria-label": label }, parts),
    html("ul", { class: "legend" }, legend),
    box,
  );
}

export const charts = (state, pointer) =>
  [...state.figures.map((name) => figure(state, name)), ...CHARTS].flatMap((kind) =>
    chart(state, pointer, ...kind),
  );

// Which chart a mouse or a finger is on, and where in that picture's own units.
export function pointerOf(event) {
  const picture = event.target.closest("svg");
  if (!picture) return null;
  const point = new DOMPoint(event.clientX, event.clientY);
  const { x } = point.matrixTransform(picture.getScreenCTM().inverse());
  return { key: picture.parentNode.dataset.key, x };
}
