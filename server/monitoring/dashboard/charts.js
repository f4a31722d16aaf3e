// Draw the line charts as SVG. The reader picks a round with the mouse, a finger or the arrow keys,
// and a tooltip shows its values.

import { html, svg } from "./dom.js";

// Positions are in SVG units, in a picture that is 360 wide and 172 high.
const PLOT_LEFT = 62;
const PLOT_WIDTH = 290;
const PLOT_BOTTOM = 150;
const PLOT_HEIGHT = 140;
const SERIES_CLASSES = ["first", "second", "third", "fourth"];

// What the reader points at, and what is picked in the chart that has the keyboard focus. Each is
// null, or a chart's key and a position `at` on its x axis.
let pointed = null;
let focused = null;
const axes = new Map(); // By a chart's key, the end of its x axis and the positions of its points.

// Format a number with at most three significant digits.
export function formatNumber(value, options = { maximumSignificantDigits: 3 }) {
  const isExtreme = value && (Math.abs(value) < 1e-4 || Math.abs(value) >= 1e6);
  return value.toLocaleString("en", { ...options, notation: isExtreme ? "scientific" : "standard" });
}

export const formatPercent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;

export function formatBytes(size) {
  const power = Math.min(Math.floor(Math.log10(Math.max(size, 1)) / 3), 4);
  return `${formatNumber(size / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

// Format a tick of the y axis.
function formatTick(value, unit) {
  if (unit === "bytes") return formatBytes(value);
  return unit === "share" ? formatPercent(value) : formatNumber(value);
}

// Format a measured value, with as many digits as the terminal gives it.
function formatValue(value, unit) {
  if (unit === "bytes") return formatBytes(value);
  if (unit === "share") return formatPercent(value, 1);
  if (unit === "index") return value.toFixed(3);
  const digits = Math.abs(value) < 1 ? 3 : 4;
  return formatNumber(value, { minimumSignificantDigits: digits, maximumSignificantDigits: digits });
}

// Round a value up to 1, 2, 4, 6 or 8 times a power of ten, for the end of an axis.
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value || 1));
  return unit * ([1, 2, 4, 6, 8].find((multiple) => multiple * unit >= value) ?? 10);
}

// Return the lower and the upper end of the y axis.
function yRange(values, unit) {
  const lowest = Math.min(...values);
  const highest = Math.max(...values, unit === "bytes" ? 4 : 0);
  const bottom = lowest < 0 ? -roundUp(-lowest) : 0; // A user's loss may be negative.
  if (["share", "index"].includes(unit) && highest <= 1) return [bottom, 1];
  return [bottom, lowest < 0 && !highest ? 0 : roundUp(highest)];
}

// Return the grid lines and the labels of both axes.
function drawAxes([bottom, top], unit, endLabel) {
  const right = PLOT_LEFT + PLOT_WIDTH;
  const grid = [0, 1, 2, 3, 4].flatMap((step) => {
    const y = PLOT_BOTTOM - (PLOT_HEIGHT * step) / 4;
    const label = formatTick(bottom + ((top - bottom) * step) / 4, unit);
    return [
      svg("line", { x1: PLOT_LEFT, x2: right, y1: y, y2: y }),
      svg("text", { x: PLOT_LEFT - 6, y: y + 4, "text-anchor": "end" }, label),
    ];
  });
  return [
    ...grid,
    svg("text", { x: PLOT_LEFT, y: 167 }, "0"),
    svg("text", { x: right, y: 167, "text-anchor": "end" }, endLabel),
  ];
}

// Return a chart's picture, with a tooltip and an invisible slider. The slider lets a keyboard or a
// screen reader step through the points, which lie at `positions` on an x axis from 0 to `end`.
// `describe` returns the lines of text for the point with an index.
function drawPlot({ key, title, end, positions, describe }, shapes) {
  axes.set(key, { end, positions });
  const nearest = (choice) => {
    if (choice?.key !== key) return null;
    const distances = positions.map((position) => Math.abs(position - choice.at));
    return distances.indexOf(Math.min(...distances));
  };
  const last = positions.length - 1;
  const picked = nearest(focused) ?? last;
  const slider = html("input", {
    type: "range", min: 0, max: last, value: picked,
    "aria-label": title, "aria-valuetext": describe(picked).join(", "),
  });
  const shown = nearest(pointed) ?? nearest(focused);
  const cursor = [];
  const tooltip = [];
  if (shown !== null) {
    const share = positions[shown] / end;
    const x = PLOT_LEFT + PLOT_WIDTH * share;
    const ends = { y1: PLOT_BOTTOM - PLOT_HEIGHT, y2: PLOT_BOTTOM };
    cursor.push(svg("line", { class: "cursor", x1: x, x2: x, ...ends }));
    const lines = describe(shown).map((text) => html("div", {}, text));
    tooltip.push(html("div", { class: share < 0.5 ? "tooltip right" : "tooltip" }, lines));
  }
  const description = `${title}, ${describe(last).join(", ")}`;
  return html(
    "div", { class: "plot", "data-plot": key },
    svg("svg", { viewBox: "0 0 360 172", role: "img", "aria-label": description }, shapes, cursor),
    slider,
    tooltip,
  );
}

// Return one chart as a section element, or an empty array if it has no data. The fields of `chart`
// are defined in curves.py.
function drawChart(state, { key, title, explanation, unit, limit, series: columns }) {
  // Round 0 is the untrained model, which has caused no traffic.
  const points = state.points
    .filter((point) => point.round || unit !== "bytes")
    .filter((point) => columns.some(([column]) => column in point));
  if (!points.length) return [];
  const series = columns
    .map(([column, label]) => ({ column, label, own: points.filter((point) => column in point) }))
    .filter(({ own }) => own.length);
  const values = series.flatMap(({ column, own }) => own.map((point) => point[column]));
  const [bottom, top] = yRange(limit ? [...values, limit] : values, unit);
  // The x axis grows with the run, or a very long run would leave its curve in a corner.
  const end = Math.max(1, Math.min(state.rounds || state.round, Math.max(50, roundUp(state.round))));
  const x = (round) => PLOT_LEFT + (PLOT_WIDTH * round) / end;
  const y = (value) =>
    PLOT_BOTTOM - PLOT_HEIGHT * Math.min(Math.max((value - bottom) / (top - bottom), 0), 1);

  const shapes = drawAxes([bottom, top], unit, `round ${end}`);
  const legendItem = (className, label) => html("li", {}, html("i", { class: className }), label);
  const legend = series.flatMap(({ column, label, own }, index) => {
    const style = { class: SERIES_CLASSES[index] };
    const spread = `${column}_std`;
    // Return the curve's coordinates, shifted by this many standard deviations.
    const curve = (shift) => own.map((p) => `${x(p.round)},${y(p[column] + shift * (p[spread] ?? 0))}`);
    const last = own.at(-1);
    shapes.push(
      svg("polygon", { ...style, points: [...curve(1), ...curve(-1).reverse()].join(" ") }),
      svg("polyline", { ...style, points: curve(0).join(" "), "data-column": column }),
      svg("circle", { ...style, cx: x(last.round), cy: y(last[column]), r: index ? 2.5 : 4.5 }),
    );
    const band = legendItem(`band ${style.class}`, "standard deviation between clients");
    const hasBand = own.length > 1 && own.some((point) => spread in point);
    return [legendItem(style.class, label), ...(hasBand ? [band] : [])];
  });
  if (limit) {
    shapes.push(svg("polyline", { class: "second", points: `${x(0)},${y(limit)} ${x(end)},${y(limit)}` }));
    legend.push(legendItem("second", "limit"));
  }

  const describe = (index) => [
    `round ${points[index].round}`,
    ...series
      .filter(({ column }) => column in points[index])
      .map(({ column, label }) => `${label}: ${formatValue(points[index][column], unit)}`),
  ];
  const positions = points.map((point) => point.round);
  return html(
    "section", { "data-key": key },
    html("h2", {}, title),
    drawPlot({ key, title, end, positions, describe }, shapes),
    html("ul", { class: "legend" }, legend),
    html("p", { class: "explanation" }, explanation),
  );
}

// Return the picture of a survival curve and its interval, from the rows of survival.csv.
export function survivalChart(rows, timeName) {
  const end = rows.at(-1).time;
  const x = (time) => PLOT_LEFT + (PLOT_WIDTH * time) / end;
  const y = (share) => PLOT_BOTTOM - PLOT_HEIGHT * share;
  const curve = (column) => [`${x(0)},${y(1)}`, ...rows.map((r) => `${x(r.time)},${y(r[column])}`)];
  const describe = (index) => {
    const { time, survival, low, high } = rows[index];
    return [
      `${timeName} ${time}`,
      `survival: ${formatPercent(survival, 1)}`,
      `95% interval: ${formatPercent(low, 1)} to ${formatPercent(high, 1)}`,
    ];
  };
  const positions = rows.map((row) => row.time);
  return drawPlot({ key: "survival", title: "Survival", end, positions, describe }, [
    ...drawAxes([0, 1], "share", `${timeName} ${end}`),
    svg("polygon", { class: "first", points: [...curve("high"), ...curve("low").reverse()].join(" ") }),
    svg("polyline", { class: "first", points: curve("survival").join(" ") }),
  ]);
}

// Return the elements of all the charts that have data.
export const drawCharts = (state) => state.charts.flatMap((chart) => drawChart(state, chart));

// Track which point the reader picks in the charts inside `container`, and call `redraw` each time.
export function trackSelection(container, redraw) {
  const keyOf = (event) => event.target.closest(".plot")?.dataset.plot;
  for (const type of ["pointermove", "pointerdown", "pointerleave"]) {
    container.addEventListener(type, (event) => {
      // Lifting a finger fires pointerleave, but only then can the reader see the tooltip.
      if (type === "pointerleave" && event.pointerType === "touch") return;
      const picture = event.target.closest("svg");
      if (!picture && !pointed) return;
      pointed = null;
      if (picture) {
        const key = keyOf(event);
        const screenPoint = new DOMPoint(event.clientX, event.clientY);
        const { x } = screenPoint.matrixTransform(picture.getScreenCTM().inverse());
        pointed = { key, at: (axes.get(key).end * (x - PLOT_LEFT)) / PLOT_WIDTH };
      }
      redraw();
    });
  }
  // A focused slider stays on its point, or a screen reader would announce every new round.
  for (const type of ["focusin", "input", "focusout"]) {
    container.addEventListener(type, (event) => {
      const key = keyOf(event);
      if (!key) return;
      pointed = null;
      focused = type === "focusout" ? null : { key, at: axes.get(key).positions[event.target.value] };
      // Removing a chart fires focusout in the middle of an update, which must finish first.
      queueMicrotask(redraw);
    });
  }
}
