// Draws each state that the server pushes, and says so when no more come.

import { bytes, charts, figure, number, percent, pointerOf } from "./charts.js";
import { html, update, write } from "./elements.js";
import { columns, together } from "./sites.js";

const SILENCE_MS = 5000; // A running server gives a sign of life twice a second.
const LOST = "The server is not answering. This page goes on when it is back.";

const $ = (id) => document.getElementById(id);
const range = (length) => Array.from({ length }, (_, index) => index);

const duration = (s) =>
  s < 120 ? `${Math.round(s)} s` : s < 7200 ? `${Math.round(s / 60)} min` : `${number(s / 3600)} h`;

// A figure's last value. It says so if that is from training, or from an earlier round.
function latest(state, name) {
  const [title, format, sources] = figure(state, name);
  const column = Object.keys(sources).find((each) => state.points.some((point) => each in point));
  const point = state.points.findLast((each) => column in each);
  const when = point.round === state.round ? "" : ` in round ${point.round}`;
  const where = column.startsWith("train_") ? " (training)" : "";
  return [title + where + when, format(point[column], 1), column];
}

// `live` is whether the run is known to be going on. Only then is anything said of the present.
function figures(state, live) {
  const { bytes_up: up, bytes_down: down } = state.totals;
  const epsilon = state.seeded ? "Epsilon (no guarantee)" : "Epsilon";
  return [
    ["Rounds", `${state.round} of ${state.rounds}`],
    ...state.figures.map((name) => latest(state, name)),
    [epsilon, state.epsilon != null && number(state.epsilon)],
    ["Staleness in the last round", state.staleness != null && state.staleness.toFixed(1)],
    ["Clients", live && !state.withheld && `${state.connected} of ${state.shards}`],
    ["Time left", live && state.seconds_left && duration(state.seconds_left)],
    ["Received", up != null && bytes(up)],
    ["Sent", down != null && bytes(down)],
  ]
    .filter(([, value]) => value)
    .map(([name, value, key = name]) =>
      html("div", { "data-key": key }, html("dt", {}, name), html("dd", {}, value)),
    );
}

function neverCounted({ never_counted: sites, more_never_counted: more }) {
  const lines = sites.map(([name, cause]) => html("li", {}, html("b", {}, name), `: ${cause}`));
  return more ? [...lines, html("li", {}, `and ${more} more`)] : lines;
}

const PALETTE = "4e79a7 f28e2b e15759 76b7b2 59a14f edc948 b07aa1 ff9da7 9c755f bab0ac".split(" ");

function swatch(label, title) {
  const node = html("i", { title });
  node.style.background = PALETTE[label] ? `#${PALETTE[label]}` : `hsl(${label * 137} 50% 55%)`;
  return node;
}

const hasClasses = (state) => state.classes.length > 1; // or else one stands for all samples

function clientRows(state, live) {
  const size = (shard) => state.classes.reduce((sum, { counts }) => sum + counts[shard], 0);
  const largest = Math.max(1, ...range(state.shards_shown).map(size));
  const row = (shard, client) => {
    const busy = ["training", "evaluating", "uploading"].includes(client?.state);
    const activity = client ? client.state + (busy ? ` ${percent(client.done)}` : "") : "no client";
    const classes = state.classes.map(({ name, counts }, label) => {
      const part = swatch(label, `${name}: ${counts[shard] ?? 0}`);
      part.style.width = `${(100 * (counts[shard] ?? 0)) / largest}%`;
      return part;
    });
    const who = [...new Set([state.names[shard], client?.name])].filter(Boolean).join(" · ");
    const mark = { class: "vouched", title: "Vouched for by an invite of its own" };
    const vouched = client?.vouched ? html("span", mark, "✓ ") : "";
    return html(
      "tr", {},
      html("td", {}, shard ?? ""),
      html("td", { title: client ? `${who}, pid ${client.pid}` : who }, vouched, who),
      live
        ? html("td", { class: client?.state ?? "absent" }, activity)
        : html("td", { class: "unknown" }, state.finished || state.failure ? "" : "unknown"),
      html("td", {}, (client?.samples || size(shard) || "").toLocaleString("en")),
      html("td", {}, html("div", { class: "bar" }, classes)),
    );
  };
  const holder = state.names.length ? "site" : "client";
  const bar = hasClasses(state) ? "classes" : "size";
  const headers = ["shard", holder, "state", "samples", bar];
  const more = state.shards - state.shards_shown;
  return [
    html("tr", {}, headers.map((name) => html("th", {}, name))),
    ...range(state.shards_shown).map((s) => row(s, state.clients.find((c) => c.shard === s))),
    ...state.clients.filter((client) => client.shard === null).map((client) => row(null, client)),
    ...(more ? [html("tr", {}, html("td", { colspan: 5 }, `and ${more} more shards`))] : []),
  ];
}

function timelineRows(state) {
  const cell = (round, shard) => {
    const kinds = ["connected", "counted", "join", "refusal", "leave", "far"].filter((kind) =>
      round[kind].includes(shard),
    );
    const marks = { leave: "✕", join: "▲", refusal: "!", far: "◆" };
    const text = Object.keys(marks).filter((kind) => kinds.includes(kind)).map((k) => marks[k]);
    const title = `round ${round.round}, shard ${shard}: ${kinds.join(", ") || "no client"}`;
    const look = [...kinds, round.restart ? "restart" : ""].join(" ");
    return html("td", { class: look, title }, text);
  };
  const label = ({ round }) => html("th", {}, round % 5 && round !== 1 ? "" : round);
  const colspan = state.timeline.length || 1;
  const name = (shard) => (state.names[shard] ? `${shard}: ${state.names[shard]}` : shard);
  const row = (shard) =>
    html("tr", {}, html("th", {}, name(shard)), state.timeline.map((round) => cell(round, shard)));
  return [
    html(
      "thead", {},
      html("tr", {}, html("th", {}), html("th", { colspan }, html("span", {}, "round"))),
      html("tr", {}, html("th", {}, "shard"), state.timeline.map(label)),
    ),
    html("tbody", {}, range(state.shards_shown).map(row)),
  ];
}

function logLine({ number: key, time, kind, text }) {
  const clock = time ? html("time", {}, new Date(1000 * time).toLocaleTimeString("en-GB")) : "";
  return html("li", { class: kind, "data-key": key }, clock, text);
}

function whereResultsAre({ finished, failure, folder, ...state }) {
  const others = [
    state.has_report && "report.html",
    state.together?.rows.length && "sites.csv",
    state.columns && "schema.toml",
  ];
  const files = `${["model.safetensors", ...others].filter(Boolean).join(", ")} and metrics.csv`;
  if (finished) return `The results are on the server, in ${folder}: ${files}.`;
  return failure ? `The run's folder on the server is ${folder}.` : "";
}

let state = null; // the last that the server has sent
let lost = false;
let pointer = null;

function drawStatus() {
  const failure = state?.failure && `The server has stopped. ${state.failure}`;
  const ending = failure || state?.result || (lost && LOST);
  $("status").className = failure || (lost && !state?.result) ? "lost" : "";
  write($("status"), ending || `Waiting for ${state.waiting_for}.`);
  // A screen reader hears of a change of phase, and not of every round.
  write($("announcement"), ending || phase());
  return !ending;
}

function phase() {
  if (state.lacks_clients) return "Waiting for clients.";
  if (state.columns?.terms.length === 0) return "Agreeing on the columns.";
  return state.has_trained && state.together ? "Each site trains alone." : "Training.";
}

function drawCharts() {
  if (state) update($("charts"), charts(state, pointer));
}

function draw() {
  const live = drawStatus();
  if (!state) return;
  const trouble = state.failure ? " stopped" : live || state.finished ? "" : " no answer";
  const title = `${state.round}/${state.rounds}${trouble} · fedloom`;
  if (document.title !== title) document.title = title;
  write($("run"), state.run);
  write($("about"), state.about);
  write($("results"), whereResultsAre(state));
  $("results").hidden = !$("results").textContent;
  $("progress").value = state.round / state.rounds;
  update($("figures"), figures(state, live));
  update($("doubts"), state.doubts.map((text) => html("p", { class: "warning" }, text)));
  $("absent-section").hidden = !state.never_counted.length;
  write($("absent-title"), state.finished ? "Never counted" : "Not counted so far");
  update($("absent"), neverCounted(state));
  $("together-section").hidden = !state.together;
  if (state.together) update($("together"), together(state.together));
  $("columns-section").hidden = !state.columns;
  if (state.columns) update($("columns"), columns(state.columns));
  drawCharts();
  $("more-figures").hidden = !state.more_figures;
  write($("more-figures"), `Further figures are in metrics.csv: ${state.more_figures} more.`);
  $("withheld").hidden = !state.withheld;
  $("clients-section").hidden = $("timeline-section").hidden = Boolean(state.withheld);
  update($("clients"), clientRows(state, live));
  $("classes").hidden = !hasClasses(state);
  update(
    $("classes"),
    state.classes.slice(0, 20).map(({ name }, i) => html("li", {}, swatch(i, name), name)),
  );
  // The timeline follows the newest round, unless the reader has scrolled back.
  const strip = $("timeline").parentNode;
  const following = strip.scrollLeft + strip.clientWidth >= strip.scrollWidth - 5;
  update($("timeline"), timelineRows(state));
  if (following) strip.scrollLeft = strip.scrollWidth;
  update($("log"), state.lines.map(logLine).reverse());
}

// A killed server closes the stream, but a frozen one, or a cut network, only falls silent.
function listen() {
  const source = new EventSource("state");
  let watchdog;
  function giveUp() {
    clearTimeout(watchdog);
    source.close();
    setTimeout(listen, 1000);
    lost = true;
    draw();
  }
  function keepWaiting() {
    clearTimeout(watchdog);
    watchdog = setTimeout(giveUp, SILENCE_MS);
  }
  source.onerror = giveUp;
  source.addEventListener("alive", keepWaiting);
  source.onmessage = (message) => {
    keepWaiting();
    [state, lost] = [JSON.parse(message.data), false];
    draw();
  };
  keepWaiting();
}

for (const kind of ["pointermove", "pointerdown", "pointerleave"]) {
  $("charts").addEventListener(kind, (event) => {
    // A finger leaves when it is lifted, which is when its owner can first see the values.
    if (kind === "pointerleave" && event.pointerType === "touch") return;
    pointer = pointerOf(event);
    drawCharts();
  });
}
listen();
