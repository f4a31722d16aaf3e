// Draw each state that the server pushes, and tell the reader when the server stops answering.
// The fields of a state are defined by page_state in state.py.

import { drawCharts, formatBytes, formatNumber, metricChart, pointerPosition } from "./charts.js";
import { html, setChildren, setText } from "./dom.js";
import {
  classSwatch, clientRows, columnList, hasClasses, paragraphs, resultTable, siteComparison,
  timelineTable,
} from "./tables.js";

const TIMEOUT_MS = 5000; // A running server sends a message twice a second.
const DISCONNECTED = "The server is not answering. This page goes on when it is back.";

const $ = (id) => document.getElementById(id);

let state = null; // The last state that the server sent.
let isDisconnected = false;
let pointer = null; // The chart and the position that the reader points at.

function formatDuration(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return `${formatNumber(seconds / 3600)} h`;
}

// Return a metric's label, its latest value and its column. The label says so if the value is from
// training, from validation or from an earlier round.
function latestValue(metric) {
  const { title, format, labels } = metricChart(state, metric);
  const column = Object.keys(labels).find((name) => state.points.some((point) => name in point));
  const point = state.points.findLast((candidate) => column in candidate);
  const source = { train: " (training)", validation: " (validation)" }[column.split("_")[0]] ?? "";
  const round = point.round === state.round ? "" : ` in round ${point.round}`;
  return [title + source + round, format(point[column], 1), column];
}

// Return the large numbers at the top of the page. Those that describe the present moment are
// shown only if `isLive`, which means that the run is known to be going on.
function headlineMetrics(isLive) {
  const { bytes_up: received, bytes_down: sent } = state.totals;
  const epsilonLabel = state.dp_seeded ? "Epsilon (no guarantee)" : "Epsilon";
  return [
    ["Rounds", `${state.round} of ${state.rounds}`],
    ...state.metrics.map(latestValue),
    [epsilonLabel, state.epsilon != null && formatNumber(state.epsilon)],
    ["Staleness in the last round", state.staleness != null && state.staleness.toFixed(1)],
    ["Clients", isLive && !state.withheld && `${state.connected} of ${state.shards}`],
    ["Time left", isLive && state.seconds_left && formatDuration(state.seconds_left)],
    ["Received", received != null && formatBytes(received)],
    ["Sent", sent != null && formatBytes(sent)],
  ]
    .filter(([, value]) => value)
    .map(([label, value, key = label]) =>
      html("div", { "data-key": key }, html("dt", {}, label), html("dd", {}, value)),
    );
}

function neverCountedItems() {
  const items = state.never_counted.map(([site, cause]) =>
    html("li", {}, html("b", {}, site), `: ${cause}`),
  );
  const omitted = state.omitted_never_counted;
  return omitted ? [...items, html("li", {}, `and ${omitted} more`)] : items;
}

function logItem({ id, time, kind, text }) {
  const clock = time ? html("time", {}, new Date(1000 * time).toLocaleTimeString("en-GB")) : "";
  return html("li", { class: kind, "data-key": id }, clock, text);
}

// Return a sentence that says where the run's files are, or "" while the run is going on.
function describeFolder() {
  if (!state.finished) {
    return state.failure ? `The run's folder on the server is ${state.folder}.` : "";
  }
  const files = [
    "model.safetensors",
    state.writes_report && "report.html",
    state.comparison?.rows.length && "sites.csv",
    ...state.tables.map(({ file }) => file),
    state.columns && "schema.toml",
  ].filter(Boolean);
  return `The results are on the server, in ${state.folder}: ${files.join(", ")} and metrics.csv.`;
}

function describePhase() {
  if (state.lacks_clients) return "Waiting for clients.";
  if (state.columns?.entries.length === 0) return "Agreeing on the columns.";
  return state.is_trained && state.comparison ? "Each site trains alone." : "Training.";
}

// Update the status line, and return whether the run is known to be going on.
function updateStatus() {
  const failure = state?.failure && `The server has stopped. ${state.failure}`;
  const ending = failure || state?.result || (isDisconnected && DISCONNECTED);
  $("status").className = failure || (isDisconnected && !state?.result) ? "error" : "";
  setText($("status"), ending || `Waiting for ${state.waiting_for}.`);
  // A screen reader announces only a change of phase, and not every round.
  setText($("announcement"), ending || describePhase());
  return !ending;
}

function updateHeader(isLive) {
  let trouble = "";
  if (state.failure) trouble = " stopped";
  else if (!isLive && !state.finished) trouble = " no answer";
  const title = `${state.round}/${state.rounds}${trouble} · fedloom`;
  if (document.title !== title) document.title = title;
  setText($("run"), state.run);
  setText($("introduction"), state.introduction);
  setText($("results"), describeFolder());
  $("results").hidden = !$("results").textContent;
  $("progress").value = state.round / state.rounds;
  setChildren($("metrics"), headlineMetrics(isLive));
  setChildren($("warnings"), paragraphs(state.warnings, "warning"));
}

function updateCharts() {
  if (state) setChildren($("charts"), drawCharts(state, pointer));
}

function updateClients(isLive) {
  $("withheld").hidden = !state.withheld;
  $("clients-section").hidden = $("timeline-section").hidden = Boolean(state.withheld);
  setChildren($("clients"), clientRows(state, isLive));
  $("classes").hidden = !hasClasses(state);
  const legend = state.classes
    .slice(0, 20)
    .map(({ name }, index) => html("li", {}, classSwatch(index, name), name));
  setChildren($("classes"), legend);
  // The timeline follows the newest round, unless the reader has scrolled back.
  const scroller = $("timeline").parentNode;
  const isAtEnd = scroller.scrollLeft + scroller.clientWidth >= scroller.scrollWidth - 5;
  setChildren($("timeline"), timelineTable(state));
  if (isAtEnd) scroller.scrollLeft = scroller.scrollWidth;
}

function updatePage() {
  const isLive = updateStatus();
  if (!state) return;
  updateHeader(isLive);
  $("never-counted-section").hidden = !state.never_counted.length;
  setText($("never-counted-title"), state.finished ? "Never counted" : "Not counted so far");
  setChildren($("never-counted"), neverCountedItems());
  $("tables").hidden = !state.tables.length;
  setChildren($("tables"), state.tables.map((table) => resultTable(table, state.survival)));
  $("comparison-section").hidden = !state.comparison;
  if (state.comparison) setChildren($("comparison"), siteComparison(state.comparison));
  $("columns-section").hidden = !state.columns;
  if (state.columns) setChildren($("columns"), columnList(state.columns));
  updateCharts();
  const omitted = state.omitted_metrics;
  $("omitted-metrics").hidden = !omitted;
  setText($("omitted-metrics"), `Further figures are in metrics.csv: ${omitted} more.`);
  updateClients(isLive);
  setChildren($("log"), state.log.map(logItem).reverse());
}

// Open the stream of states, and reopen it whenever it fails. A killed server closes the stream,
// but a frozen server or a cut network only goes silent, so there is a timeout too.
function connect() {
  const source = new EventSource("state");
  let timer;
  function reconnect() {
    clearTimeout(timer);
    source.close();
    setTimeout(connect, 1000);
    isDisconnected = true;
    updatePage();
  }
  function resetTimeout() {
    clearTimeout(timer);
    timer = setTimeout(reconnect, TIMEOUT_MS);
  }
  source.onerror = reconnect;
  source.addEventListener("alive", resetTimeout);
  source.onmessage = (message) => {
    resetTimeout();
    state = JSON.parse(message.data);
    isDisconnected = false;
    updatePage();
  };
  resetTimeout();
}

for (const type of ["pointermove", "pointerdown", "pointerleave"]) {
  $("charts").addEventListener(type, (event) => {
    // Lifting a finger fires pointerleave, but only then can the reader see the tooltip.
    if (type === "pointerleave" && event.pointerType === "touch") return;
    pointer = pointerPosition(event);
    updateCharts();
  });
}
connect();
