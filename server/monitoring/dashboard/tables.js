// Build the page's tables: the clients, the timeline, a table's columns and results, and the site
// comparison.

import { formatPercent, survivalChart } from "./charts.js";
import { html } from "./dom.js";

const PALETTE = "4e79a7 f28e2b e15759 76b7b2 59a14f edc948 b07aa1 ff9da7 9c755f bab0ac".split(" ");
const TIMELINE_SYMBOLS = { leave: "✕", join: "▲", refusal: "!", far: "◆" };

const range = (length) => Array.from({ length }, (_, index) => index);
const headerRow = (names) => html("tr", {}, names.map((name) => html("th", {}, name)));
const lines = (texts) => texts.map((text) => html("div", {}, text));

// Return a paragraph of this CSS class for each text that is not empty.
export const paragraphs = (texts, className) =>
  texts.filter(Boolean).map((text) => html("p", { class: className }, text));

// Return a small box in the color of the class with this index.
export function classSwatch(index, title) {
  const node = html("i", { title });
  node.style.background = PALETTE[index] ? `#${PALETTE[index]}` : `hsl(${index * 137} 50% 55%)`;
  return node;
}

// Data without classes has a single entry, which counts all samples.
export const hasClasses = (state) => state.classes.length > 1;

// Return a row for each shard, and for each client that waits for a shard. A client's activity is
// shown only if `isLive`, which means that the run is known to be going on.
export function clientRows(state, isLive) {
  const size = (shard) => state.classes.reduce((sum, { counts }) => sum + counts[shard], 0);
  const largest = Math.max(1, ...range(state.shards_shown).map(size));
  const row = (shard, client) => {
    const isBusy = ["training", "evaluating", "uploading"].includes(client?.state);
    const progress = isBusy ? ` ${formatPercent(client.done)}` : "";
    const activity = client ? client.state + progress : "no client";
    const segments = state.classes.map(({ name, counts }, index) => {
      const segment = classSwatch(index, `${name}: ${counts[shard] ?? 0}`);
      segment.style.width = `${(100 * (counts[shard] ?? 0)) / largest}%`;
      return segment;
    });
    const names = [...new Set([state.site_names[shard], client?.name])].filter(Boolean).join(" · ");
    const checkMark = client?.vouched
      ? html("span", { class: "vouched", title: "Vouched for by an invite of its own" }, "✓ ")
      : "";
    return html(
      "tr", {},
      html("td", {}, shard ?? ""),
      html("td", { title: client ? `${names}, pid ${client.pid}` : names }, checkMark, names),
      isLive
        ? html("td", { class: client?.state ?? "no-client" }, activity)
        : html("td", { class: "unknown" }, state.finished || state.failure ? "" : "unknown"),
      html("td", {}, (client?.samples || size(shard) || "").toLocaleString("en")),
      html("td", {}, html("div", { class: "bar" }, segments)),
    );
  };
  const nameHeader = state.site_names.length ? "site" : "client";
  const barHeader = hasClasses(state) ? "classes" : "size";
  const omitted = state.shards - state.shards_shown;
  return [
    headerRow(["shard", nameHeader, "state", "samples", barHeader]),
    ...range(state.shards_shown).map((s) => row(s, state.clients.find((c) => c.shard === s))),
    ...state.clients.filter((client) => client.shard === null).map((client) => row(null, client)),
    ...(omitted ? [html("tr", {}, html("td", { colspan: 5 }, `and ${omitted} more shards`))] : []),
  ];
}

// Return the head and the body of the timeline: a row for each shard, a column for each round.
export function timelineTable(state) {
  const cell = (round, shard) => {
    const marks = ["connected", "counted", "join", "refusal", "leave", "far"].filter((mark) =>
      round[mark].includes(shard),
    );
    const symbols = Object.entries(TIMELINE_SYMBOLS)
      .filter(([mark]) => marks.includes(mark))
      .map(([, symbol]) => symbol);
    const title = `round ${round.round}, shard ${shard}: ${marks.join(", ") || "no client"}`;
    return html("td", { class: [...marks, round.restart ? "restart" : ""].join(" "), title }, symbols);
  };
  const roundLabel = ({ round }) => html("th", {}, round === 1 || round % 5 === 0 ? round : "");
  const row = (shard) => {
    const label = state.site_names[shard] ? `${shard}: ${state.site_names[shard]}` : shard;
    return html("tr", {}, html("th", {}, label), state.timeline.map((round) => cell(round, shard)));
  };
  const colspan = state.timeline.length || 1;
  return [
    html(
      "thead", {},
      html("tr", {}, html("th", {}), html("th", { colspan }, html("span", {}, "round"))),
      html("tr", {}, html("th", {}, "shard"), state.timeline.map(roundLabel)),
    ),
    html("tbody", {}, range(state.shards_shown).map(row)),
  ];
}

// Return the list of a table's columns, and the warnings from agreeing on them.
export function columnList({ entries, warnings }) {
  const items = entries.flatMap(([term, text]) => [html("dt", {}, term), html("dd", {}, text)]);
  return [
    items.length ? html("dl", {}, items) : html("p", {}, "The sites are still to agree on them."),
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
      html("td", { class: `verdict ${winner}`, "data-label": "verdict" }, verdict),
      html("td", { class: "model-labels" }, lines(["together", "alone"])),
      scores.map((pair, index) =>
        html("td", { class: "score-pair", "data-label": titles[index] }, lines(pair)),
      ),
    );
  return html(
    "div", { class: "scroll", tabindex: 0, role: "group", "aria-label": "Each site's scores" },
    html(
      "table", { id: "sites" },
      html("thead", {}, headerRow(["site", "verdict", "model", ...titles])),
      html("tbody", {}, rows.map(row)),
    ),
  );
}

// Return the text and the table that compare the federation with each site training alone.
export const siteComparison = (comparison) => [
  html("p", {}, comparison.text),
  ...paragraphs([comparison.warning], "warning"),
  ...(comparison.rows.length ? [comparisonTable(comparison)] : []),
  ...paragraphs(comparison.notes, "note"),
];
