// Draw the line charts as SVG, with a tooltip for the round that the reader points at.

import { html, svg } from "./dom.js";

// Positions are in SVG units, in a picture that is 360 wide and 172 high.
const PLOT_LEFT = 62;
const PLOT_WIDTH = 290;
const PLOT_BOTTOM = 150;
const PLOT_HEIGHT = 140;
const SERIES_CLASSES = ["first", "second", "third", "fourth"];

// Format a number with three significant digits.
export function formatNumber(value) {
  const isExtreme = value && (Math.abs(value) < 1e-4 || Math.abs(value) >= 1e6);
  const notation = isExtreme ? "scientific" : "standard";
  return value.toLocaleString("en", { maximumSignificantDigits: 3, notation });
}

export const formatPercent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;

export function formatBytes(size) {
  const power = Math.min(Math.floor(Math.log10(Math.max(size, 1)) / 3), 4);
  return `${formatNumber(size / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

// Return the specification of a metric's chart: its title, the function that formats its values,
// and the legend's label for each column that may hold it. The preferred column comes first.
export function metricChart(state, metric) {
  const isPooled = state.pooled_metrics.includes(metric);
  return {
    title: state.metric_titles[state.metrics.indexOf(metric)],
    format: state.percent_metrics.includes(metric) ? formatPercent : formatNumber,
    labels: {
      [`test_${metric}`]: "test set",
      [`holdout_${metric}`]: isPooled ? "all holdouts pooled" : "clients' holdouts",
      [`validation_${metric}`]: "validation",
      [`train_${metric}`]: "training",
    },
  };
}

const OTHER_CHARTS = [
  {
    title: "Traffic in a round",
    format: formatBytes,
    labels: { bytes_up: "to the server", bytes_down: "to the clients" },
  },
  { title: "Privacy spent", format: formatNumber, labels: { epsilon: "epsilon" } },
];

// Round a value up to 1, 2, 4, 6 or 8 times a power of ten, for the end of an axis.
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value || 1));
  return unit * ([1, 2, 4, 6, 8].find((multiple) => multiple * unit >= value) ?? 10);
}

// Return the lower and the upper end of the y axis.
function yRange(values, format) {
  const lowest = Math.min(...values);
  const highest = Math.max(...values, format === formatBytes ? 4 : 0);
  const bottom = lowest < 0 ? -roundUp(-lowest) : 0; // A user's loss may be negative.
  if (format === formatPercent && highest <= 1) return [bottom, 1];
  return [bottom, lowest < 0 && !highest ? 0 : roundUp(highest)];
}

// Return one chart as a section element, or an empty array if it has no data.
function drawChart(state, pointer, { title, format, labels }) {
  // Round 0 is the untrained model, which has caused no traffic.
  const points = state.points.filter((point) => point.round || format !== formatBytes);
  const series = Object.keys(labels)
    .map((column) => [column, points.filter((point) => column in point)])
    .filter(([, seriesPoints]) => seriesPoints.length);
  if (!series.length) return [];
  // The key is a column and not the title, which a user's metric may share with another chart.
  const [key] = Object.keys(labels);
  const values = series.flatMap(([column, seriesPoints]) => seriesPoints.map((p) => p[column]));
  const [bottom, top] = yRange(values, format);
  // The x axis grows with the run, or a very long run would leave its curve in a corner.
  const lastRound = Math.min(state.rounds, Math.max(50, roundUp(state.round)));
  const x = (round) => PLOT_LEFT + (PLOT_WIDTH * round) / lastRound;
  const y = (value) =>
    PLOT_BOTTOM - PLOT_HEIGHT * Math.min(Math.max((value - bottom) / (top - bottom), 0), 1);

  const shapes = [0, 1, 2, 3, 4].flatMap((step) => {
    const value = bottom + ((top - bottom) * step) / 4;
    return [
      svg("line", { x1: x(0), x2: x(lastRound), y1: y(value), y2: y(value) }),
      svg("text", { x: PLOT_LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, format(value)),
    ];
  });
  shapes.push(
    svg("text", { x: x(0), y: 167 }, "0"),
    svg("text", { x: x(lastRound), y: 167, "text-anchor": "end" }, `round ${lastRound}`),
  );
  const legend = series.map(([column, seriesPoints], index) => {
    const style = { class: SERIES_CLASSES[index] };
    // Return the curve's coordinates, shifted by this many standard deviations.
    const curve = (shift) =>
      seriesPoints.map((p) => `${x(p.round)},${y(p[column] + shift * (p[`${column}_std`] ?? 0))}`);
    const last = seriesPoints.at(-1);
    shapes.push(
      svg("polygon", { ...style, points: [...curve(1), ...curve(-1).reverse()].join(" ") }),
      svg("polyline", { ...style, points: curve(0).join(" "), "data-column": column }),
      svg("circle", { ...style, cx: x(last.round), cy: y(last[column]), r: index ? 2.5 : 4.5 }),
    );
    const caveat = column === "epsilon" && state.dp_seeded ? ", seeded: no guarantee" : "";
    return html("li", {}, html("i", style), labels[column] + caveat);
  });

  const drawnPoints = points.filter((point) => series.some(([column]) => column in point));
  const describe = (point) => [
    `round ${point.round}`,
    ...series.filter(([c]) => c in point).map(([c]) => `${labels[c]}: ${format(point[c], 1)}`),
  ];
  const tooltip = [];
  if (pointer?.key === key) {
    const distance = (point) => Math.abs(x(point.round) - pointer.x);
    const nearest = drawnPoints.reduce((a, b) => (distance(b) < distance(a) ? b : a));
    const cursorX = x(nearest.round);
    shapes.push(svg("line", { class: "cursor", x1: cursorX, x2: cursorX, y1: y(top), y2: y(bottom) }));
    const classes = cursorX < PLOT_LEFT + PLOT_WIDTH / 2 ? "tooltip right" : "tooltip";
    const lines = describe(nearest).map((text) => html("div", {}, text));
    tooltip.push(html("div", { class: classes }, lines));
  }
  const description = `${title}, ${describe(drawnPoints.at(-1)).join(", ")}`;
  return html(
    "section", { "data-key": key },
    html("h2", {}, title),
    svg("svg", { viewBox: "0 0 360 172", role: "img", "aria-label": description }, shapes),
    html("ul", { class: "legend" }, legend),
    tooltip,
  );
}

// Return the picture of a survival curve and its interval, from the rows of survival.csv.
export function survivalChart(rows, timeName) {
  const last = rows.at(-1);
  const x = (time) => PLOT_LEFT + (PLOT_WIDTH * time) / last.time;
  const y = (share) => PLOT_BOTTOM - PLOT_HEIGHT * share;
  const curve = (column) => [`${x(0)},${y(1)}`, ...rows.map((r) => `${x(r.time)},${y(r[column])}`)];
  const end = `${timeName} ${last.time}`;
  const description = `Survival falls to ${formatPercent(last.survival)} at ${end}`;
  return svg(
    "svg", { viewBox: "0 0 360 172", role: "img", "aria-label": description },
    [0, 0.25, 0.5, 0.75, 1].flatMap((share) => [
      svg("line", { x1: x(0), x2: x(last.time), y1: y(share), y2: y(share) }),
      svg("text", { x: PLOT_LEFT - 6, y: y(share) + 4, "text-anchor": "end" }, formatPercent(share)),
    ]),
    svg("text", { x: x(0), y: 167 }, "0"),
    svg("text", { x: x(last.time), y: 167, "text-anchor": "end" }, end),
    svg("polygon", { class: "first", points: [...curve("high"), ...curve("low").reverse()].join(" ") }),
    svg("polyline", { class: "first", points: curve("survival").join(" ") }),
  );
}

// Return the elements of all the charts that have data.
export function drawCharts(state, pointer) {
  const charts = [...state.metrics.map((metric) => metricChart(state, metric)), ...OTHER_CHARTS];
  return charts.flatMap((chart) => drawChart(state, pointer, chart));
}

// Return the key of the chart under a mouse or finger and the x position in SVG units, or null.
export function pointerPosition(event) {
  const picture = event.target.closest("svg");
  if (!picture) return null;
  const point = new DOMPoint(event.clientX, event.clientY);
  const { x } = point.matrixTransform(picture.getScreenCTM().inverse());
  return { key: picture.parentNode.dataset.key, x };
}
