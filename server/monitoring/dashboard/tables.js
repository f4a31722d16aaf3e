// Build the page's tables: the clients, the timeline, a table's columns and results, and the site
// comparison.

import { formatPercent, survivalChart } from "./charts.js";
import { html } from "./dom.js";

// The colors of the classes. The report has the same ones, in lab/reports/client_plots.py.
const PALETTE = (
  "1f77b4 ff7f0e 2ca02c d62728 9467bd 8c564b e377c2 7f7f7f bcbd22 17becf " +
  "aec7e8 ffbb78 98df8a ff9896 c5b0d5 c49c94 f7b6d2 c7c7c7 dbdb8d 9edae5"
).split(" ");
const TIMELINE_MARKS = {
  connected: { symbol: "", words: "connected" },
  counted: { symbol: "", words: "update counted" },
  leave: { symbol: "✕", words: "left" },
  join: { symbol: "▲", words: "joined" },
  refusal: { symbol: "!", words: "reply refused" },
  far: { symbol: "◆", words: "update far from the others" },
};

const range = (length) => Array.from({ length }, (_, index) => index);
const headerRow = (names) => html("tr", {}, names.map((name) => html("th", {}, name)));
const lines = (texts) => texts.map((text) => html("div", {}, text));

// Return a paragraph of this CSS class for each text that is not empty.
export const paragraphs = (texts, className) =>
  texts.filter(Boolean).map((text) => html("p", { class: className }, text));

// Return a small box in the color of the class with this index.
function classSwatch(index, title) {
  const node = html("i", { title });
  node.style.background = `#${PALETTE[index % PALETTE.length]}`;
  return node;
}

const holderOf = (state, shard) =>
  [...state.clients, ...state.absent].find((client) => client.shard === shard);

// Return how many samples a shard's client trains on, or 0 if that is withheld or not yet known.
const samplesOf = (state, shard) => holderOf(state, shard)?.samples || state.shard_sizes[shard] || 0;

// Return the name, index and count of each class that a shard is known to have.
const classesOf = (state, shard) =>
  state.classes
    .map(({ name, counts }, index) => ({ name, index, count: counts[shard] }))
    .filter(({ count }) => count);

const withholdsClasses = (state, shard) =>
  state.has_classes && samplesOf(state, shard) > 0 && !classesOf(state, shard).length;

// Return the legend of the bars that show each shard's classes.
export function classLegend(state) {
  const items = state.classes
    .slice(0, 20)
    .map(({ name }, index) => html("li", {}, classSwatch(index, name), name));
  if (range(state.shards_shown).some((shard) => withholdsClasses(state, shard))) {
    items.push(html("li", {}, html("i", { class: "withheld" }), "class counts withheld"));
  }
  return items;
}

// Return a bar whose length shows a shard's samples, divided by class if the classes are known.
function sizeBar(state, shard, largest) {
  const samples = samplesOf(state, shard);
  if (!samples) return [];
  const classes = classesOf(state, shard);
  const describe = ({ name, count }) => `${name}: ${count}`;
  let label = classes.map(describe).join(", ") || `${samples} samples`;
  const segments = classes.map((each) => {
    const segment = classSwatch(each.index, describe(each));
    segment.style.flexGrow = each.count;
    return segment;
  });
  const isWithheld = withholdsClasses(state, shard);
  if (isWithheld) label = "class counts withheld";
  const attributes = { class: isWithheld ? "bar withheld" : "bar", role: "img", "aria-label": label };
  const bar = html("div", attributes, segments);
  bar.style.width = `${(100 * samples) / largest}%`;
  return bar;
}

// Return a client's name, after that of its site if the server has all the sites' data.
function clientName(state, shard, name) {
  const text = [...new Set([state.site_names[shard], name])].filter(Boolean).join(" · ");
  const isAttacker = shard !== null && shard < state.attack?.attackers;
  return isAttacker ? [text, " ", html("span", { class: "attacker" }, "attacker")] : [text];
}

// Return a row for each shard, and for each client that waits for a shard. A client's activity is
// shown only if `isLive`, which means that the run is known to be going on.
export function clientRows(state, isLive) {
  const largest = Math.max(1, ...range(state.shards_shown).map((shard) => samplesOf(state, shard)));
  const row = (shard, client) => {
    const isBusy = ["training", "evaluating", "uploading"].includes(client?.state);
    // A client that withholds its size reports no progress either.
    const progress = isBusy && !state.sizes_withheld ? ` ${formatPercent(client.done)}` : "";
    const activity = client ? client.state + progress : "no client";
    const checkMark = client?.vouched
      ? html("span", { class: "vouched", title: "Joined with an invite of its own" }, "✓ ")
      : "";
    const samples = shard === null ? 0 : samplesOf(state, shard);
    const unknown = client && shard !== null && state.sizes_withheld ? "withheld" : "";
    return html(
      "tr", {},
      html("td", {}, shard ?? ""),
      html("td", client?.pid ? { title: `pid ${client.pid}` } : {}, checkMark, clientName(state, shard, client?.name)),
      isLive
        ? html("td", { class: client?.state ?? "absent" }, activity)
        : html("td", { class: "unknown" }, state.finished || state.failure ? "" : "unknown"),
      html("td", {}, samples ? samples.toLocaleString("en") : unknown),
      html("td", {}, shard === null ? [] : sizeBar(state, shard, largest)),
    );
  };
  const nameHeader = state.has_sites ? "site" : "client";
  const barHeader = state.has_classes ? "classes" : "size";
  const omitted = state.shards - state.shards_shown;
  return [
    headerRow(["shard", nameHeader, "state", "training samples", barHeader]),
    ...range(state.shards_shown).map((shard) => row(shard, holderOf(state, shard))),
    ...state.clients.filter((client) => client.shard === null).map((client) => row(null, client)),
    ...(omitted ? [html("tr", {}, html("td", { colspan: 5 }, `and ${omitted} more shards`))] : []),
  ];
}

// Return the head and the body of the timeline: a column for each round, and a row for each client
// that has held a shard.
export function timelineTable(state) {
  const { rounds, rows } = state.timeline;
  const cell = (text, index) => {
    const { round, restart } = rounds[index];
    const marks = Object.keys(TIMELINE_MARKS).filter((mark) => text.split(" ").includes(mark));
    const symbols = marks.map((mark) => TIMELINE_MARKS[mark].symbol).join("");
    const words = marks.map((mark) => TIMELINE_MARKS[mark].words).join(", ") || "not connected";
    const title = `round ${round}: ${words}${restart ? ", server restarted" : ""}`;
    return html("td", { class: restart ? `${text} restart` : text, title, "aria-label": title }, symbols);
  };
  const roundLabel = ({ round }) => html("th", {}, round === 1 || round % 5 === 0 ? round : "");
  const row = ({ shard, name, cells }) =>
    html(
      "tr", { "data-key": `${shard} ${name}` },
      html("th", { scope: "row" }, html("div", {}, name ? `${shard}: ` : shard, clientName(state, shard, name))),
      cells.map(cell),
    );
  return [
    html("thead", {}, html("tr", {}, html("th", {}, "round"), rounds.map(roundLabel))),
    html("tbody", {}, rows.map(row)),
  ];
}

// Return the list of a table's columns, and the warnings from agreeing on them.
export function columnList({ entries, warnings }) {
  const items = entries.flatMap(([term, text]) => [html("dt", {}, term), html("dd", {}, text)]);
  return [
    items.length ? html("dl", {}, items) : html("p", {}, "The sites have not agreed on them yet."),
    ...paragraphs(warnings, "warning"),
  ];
}

// Return the section for a description, coefficients or a survival curve, whose points are `curve`.
export function resultTable({ key, title, rows: [header, ...rows], notes, warnings }, curve) {
  const row = ([name, ...cells]) =>
    html("tr", {}, html("th", { scope: "row" }, name), cells.map((cell) => html("td", {}, cell)));
  const table = html(
    "div", { class: "scroll", tabindex: 0, role: "group", "aria-label": title },
    html("table", {}, html("thead", {}, headerRow(header)), html("tbody", {}, rows.map(row))),
  );
  return html(
    "section", { "data-key": key },
    html("h2", {}, title),
    paragraphs(warnings, "warning"),
    key === "survival" && curve.length ? survivalChart(curve, header[0]) : [],
    rows.length ? table : [],
    paragraphs(notes, "note"),
  );
}

function comparisonTable({ metric_titles: titles, rows }) {
  const row = ({ site, verdict, clear_winner: winner, size, scores }) =>
    html(
      "tr", {},
      html("th", { scope: "row" }, html("div", {}, site), html("div", { class: "size" }, size)),
      html("td", { class: `verdict ${winner}`, "data-label": "Verdict" }, verdict),
      scores.map((pair, index) =>
        html("td", { class: "score-pair", "data-label": titles[index] }, lines(pair)),
      ),
    );
  return html(
    "div", { class: "scroll", tabindex: 0, role: "group", "aria-label": "Each site's scores" },
    html("table", { id: "sites" }, html("tbody", {}, rows.map(row))),
  );
}

// Return the text and the table that compare the federation with each site training alone.
export const siteComparison = (comparison) => [
  html("p", {}, comparison.text),
  ...paragraphs([comparison.warning], "warning"),
  ...(comparison.rows.length ? [comparisonTable(comparison)] : []),
  ...paragraphs(comparison.notes, "note"),
];
