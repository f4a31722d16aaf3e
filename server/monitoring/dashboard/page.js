// Draw each state of the run, and tell the reader when its server stops answering.
// The fields of a state are defined by page_state in state.py.

import { drawCharts, formatBytes, formatNumber, trackSelection } from "./charts.js";
import { followServer } from "./connection.js";
import { html, setChildren, setText, showText } from "./dom.js";
import {
  classLegend, clientRows, columnList, paragraphs, resultTable, siteComparison, timelineTable,
} from "./tables.js";

const DISCONNECTED = "The server is not answering.";
const DISCONNECTED_ADVICE =
  "This page reconnects if the server returns at this address. If the server has stopped, run the " +
  'same command to resume. If it is running, open the address that it printed after "Dashboard:".';

const $ = (id) => document.getElementById(id);

let state = null; // The last state of the run that this page shows.
let isDisconnected = false;
let otherRun = null; // The name of another run that now answers at this address.

function formatDuration(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return `${formatNumber(seconds / 3600)} h`;
}

// Return the large numbers at the top of the page. Those that describe the present moment are
// shown only if `isLive`, which means that the run is known to be going on.
function headlineMetrics(isLive) {
  const { bytes_up: received, bytes_down: sent } = state.totals;
  const { budget } = state;
  return [
    // A regression takes as many iterations as it needs.
    state.is_regression ? ["Iterations", `${state.round}`] : ["Rounds", `${state.round} of ${state.rounds}`],
    ...state.latest.map(({ label, value, column, explanation }) => [label, value, column, explanation]),
    [budget?.label, budget?.spent],
    ["Epsilon limit", budget?.limit],
    ["Delta", budget?.delta],
    ["Staleness in the last round", state.staleness != null && state.staleness.toFixed(1)],
    ["Clients", isLive && !state.withheld && `${state.connected} of ${state.shards}`],
    ["Time left", isLive && state.seconds_left && formatDuration(state.seconds_left)],
    ["Received", received != null && formatBytes(received)],
    ["Sent", sent != null && formatBytes(sent)],
  ]
    .filter(([, value]) => value)
    .map(([label, value, key = label, title = ""]) =>
      html("div", { "data-key": key, title }, html("dt", {}, label), html("dd", {}, value)),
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
  if (!state.finished && !state.failure) return "";
  if (!state.files.length) return `The run's folder on the server is ${state.folder}.`;
  const files = new Intl.ListFormat("en-GB").format(state.files);
  return `The results are on the server, in ${state.folder}: ${files}.`;
}

function describePhase() {
  if (state.lacks_clients) return "Waiting for clients.";
  if (state.columns?.entries.length === 0) return "Agreeing on the columns.";
  return state.is_trained && state.comparison ? "Each site trains alone." : "Training.";
}

function describeWait() {
  const step = state.is_regression ? "Iteration" : "Round";
  if (state.is_pausing) return `${step} ${state.round} is done. The next one starts shortly.`;
  return `Waiting for ${state.waiting_for}.`;
}

// Update the status line, and return whether the run is known to be going on.
function updateStatus() {
  const failure = state?.failure && `The server has stopped. ${state.failure}`;
  const ending = failure || state?.result || (isDisconnected && DISCONNECTED);
  $("status").className = failure || (isDisconnected && !state?.result) ? "error" : "";
  setText($("status"), ending || describeWait());
  let advice = ending === DISCONNECTED ? DISCONNECTED_ADVICE : "";
  if (otherRun !== null) {
    advice = `Another run, ${otherRun}, now has this address. This page still shows ${state.run}. `;
    advice += "Reload it to see the other run.";
    if (ending === DISCONNECTED) {
      advice += ` If ${state.run} has restarted, open the address that it printed after "Dashboard:".`;
    }
  }
  showText($("advice"), advice);
  // A screen reader announces only a change of phase, and not every round.
  setText($("announcement"), `${ending || describePhase()} ${advice}`.trim());
  return !ending;
}

function updateHeader(isLive) {
  let trouble = "";
  if (state.failure) trouble = " stopped";
  else if (!isLive && !state.finished) trouble = " no answer";
  const step = state.is_regression ? `Iteration ${state.round}` : `${state.round}/${state.rounds}`;
  const title = `${step}${trouble} · fedloom`;
  if (document.title !== title) document.title = title;
  setText($("run"), state.run);
  setText($("introduction"), state.introduction);
  showText($("results"), describeFolder());
  showText($("attack"), state.attack?.text);
  const planned = state.rounds || state.round + (state.is_trained ? 0 : 1);
  $("progress").value = state.round / (planned || 1);
  setChildren($("metrics"), headlineMetrics(isLive));
  setChildren($("warnings"), paragraphs(state.warnings, "warning"));
}

function updateCharts() {
  if (!state) return;
  setChildren($("charts"), drawCharts(state));
  setChildren($("tables"), state.tables.map((table) => resultTable(table, state.survival)));
}

function updateClients(isLive) {
  $("withheld").hidden = !state.withheld;
  $("clients-section").hidden = $("timeline-section").hidden = Boolean(state.withheld);
  setChildren($("clients"), clientRows(state, isLive));
  setChildren($("classes"), classLegend(state));
  setChildren($("departures"), paragraphs(state.departures, "warning"));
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
  $("comparison-section").hidden = !state.comparison;
  if (state.comparison) setChildren($("comparison"), siteComparison(state.comparison));
  $("columns-section").hidden = !state.columns;
  if (state.columns) setChildren($("columns"), columnList(state.columns));
  updateCharts();
  const omitted = state.omitted_metrics;
  showText($("omitted-metrics"), omitted && `Further metrics are in metrics.csv: ${omitted} more.`);
  updateClients(isLive);
  setChildren($("log"), state.log.map(logItem).reverse());
}

// Show a new state, unless it is that of another run which has taken this run's address.
function onState(next) {
  isDisconnected = Boolean(state) && next.run_key !== state.run_key;
  otherRun = isDisconnected ? next.run : null;
  if (!isDisconnected) state = next;
  updatePage();
}

function onFailure() {
  isDisconnected = true;
  otherRun = null;
  updatePage();
}

trackSelection(document.querySelector("main"), updateCharts);
const firstState = JSON.parse($("first-state").textContent); // The server puts it into the page.
if (firstState) onState(firstState);
followServer(onState, onFailure);
