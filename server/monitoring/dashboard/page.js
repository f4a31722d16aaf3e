// Draws each state that the server pushes. Text only ever enters the page as text nodes, so a
// client's name cannot become markup.

const $ = (id) => document.getElementById(id);
const range = (length) => Array.from({ length }, (_, index) => index);

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat());
  return node;
}
const html = (tag, attributes, ...children) =>
  build(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const number = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
const percent = (share) => `${Math.round(100 * share)}%`;
const duration = (s) =>
  s < 120 ? `${Math.round(s)} s` : s < 7200 ? `${Math.round(s / 60)} min` : `${number(s / 3600)} h`;
function bytes(size) {
  const power = Math.min(Math.floor(Math.log10(size || 1) / 3), 4);
  return `${number(size / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

const CHARTS = [
  ["Accuracy", percent, { test_accuracy: "test set", holdout_accuracy: "clients' holdouts" }],
  ["Loss", number, { test_loss: "test set", holdout_loss: "holdouts", train_loss: "training" }],
  ["Traffic in a round", bytes, { bytes_up: "to the server", bytes_down: "to the clients" }],
  ["Privacy spent", number, { epsilon: "epsilon" }],
];

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value || 1));
  return unit * [1, 2, 4, 6, 8, 10].find((multiple) => multiple * unit >= value);
}

function chart(state, title, format, names) {
  const series = Object.keys(names)
    .map((column) => [column, state.points.filter((point) => column in point)])
    .filter(([, points]) => points.length)
    .slice(0, 2);
  if (!series.length) return [];
  const highest = Math.max(...series.flatMap(([column, points]) => points.map((p) => p[column])));
  const top = format === percent ? 1 : roundUp(highest);
  // A run that is meant to go on for very long would leave its curve in a corner.
  const end = Math.min(state.rounds, Math.max(50, roundUp(state.round)));
  const x = (round) => 52 + (300 * round) / end;
  const y = (value) => 150 - (140 * Math.min(Math.max(value / top, 0), 1));

  const parts = range(5).flatMap((step) => {
    const height = y((top * step) / 4);
    return [
      svg("line", { x1: x(0), x2: x(end), y1: height, y2: height }),
      svg("text", { x: 46, y: height + 4, "text-anchor": "end" }, format((top * step) / 4)),
    ];
  });
  parts.push(svg("text", { x: x(0), y: 166 }, "0"));
  parts.push(svg("text", { x: x(end), y: 166, "text-anchor": "end" }, `round ${end}`));
  const legend = series.map(([column, points], index) => {
    const colour = { class: index ? "second" : "first" };
    const line = (side) =>
      points.map((p) => `${x(p.round)},${y(p[column] + side * (p[`${column}_std`] ?? 0))}`);
    const last = points.at(-1);
    parts.push(
      svg("polygon", { ...colour, points: [...line(1), ...line(-1).reverse()].join(" ") }),
      svg("polyline", { ...colour, points: line(0).join(" "), "data-column": column }),
      svg("circle", { ...colour, cx: x(last.round), cy: y(last[column]), r: 3 }),
    );
    return html("li", {}, html("i", colour), names[column]);
  });
  const picture = svg("svg", { viewBox: "0 0 360 172", role: "img", "aria-label": title }, parts);
  return html("section", {}, html("h2", {}, title), picture, html("ul", { class: "legend" }, legend));
}

function figures(state) {
  const { bytes_up: up, bytes_down: down } = state.totals;
  const epsilon = state.points.at(-1)?.epsilon;
  return [
    ["Rounds", `${state.round} of ${state.rounds}`],
    ["Accuracy", state.test_accuracy != null && `${(100 * state.test_accuracy).toFixed(1)}%`],
    ["Epsilon", epsilon != null && number(epsilon)],
    ["Clients", !state.withheld && `${state.connected} of ${state.shards}`],
    ["Time left", state.seconds_left && duration(state.seconds_left)],
    ["Received", up != null && bytes(up)],
    ["Sent", down != null && bytes(down)],
  ]
    .filter(([, value]) => value)
    .map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value)));
}

const PALETTE = "4e79a7 f28e2b e15759 76b7b2 59a14f edc948 b07aa1 ff9da7 9c755f bab0ac".split(" ");

function swatch(label, title) {
  const node = html("i", { title });
  node.style.background = PALETTE[label] ? `#${PALETTE[label]}` : `hsl(${label * 137} 50% 55%)`;
  return node;
}

function clientRows(state) {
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
    return html(
      "tr", {},
      html("td", {}, shard ?? ""),
      html("td", { title: client ? `${client.name}, pid ${client.pid}` : "" }, client?.name ?? ""),
      html("td", { class: client?.state ?? "absent" }, state.finished ? "" : activity),
      html("td", {}, (client?.samples || size(shard) || "").toLocaleString("en")),
      html("td", {}, html("div", { class: "bar" }, classes)),
    );
  };
  const headers = ["shard", "client", "state", "samples", "classes"];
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
    const kinds = ["connected", "counted", "join", "refusal", "leave"].filter((kind) =>
      round[kind].includes(shard),
    );
    const marks = { leave: "✕", join: "▲", refusal: "!" };
    const text = Object.keys(marks).filter((kind) => kinds.includes(kind)).map((k) => marks[k]);
    const title = `round ${round.round}, shard ${shard}: ${kinds.join(", ") || "no client"}`;
    return html("td", { class: [...kinds, round.restart ? "restart" : ""].join(" "), title }, text);
  };
  const label = ({ round }) => html("th", {}, round % 5 && round !== 1 ? "" : round);
  const row = (shard) =>
    html("tr", {}, html("th", {}, shard), state.timeline.map((round) => cell(round, shard)));
  return [
    html("thead", {}, html("tr", {}, html("th", {}, "round"), state.timeline.map(label))),
    html("tbody", {}, range(state.shards_shown).map(row)),
  ];
}

function logLine({ time, kind, text }) {
  const clock = time ? html("time", {}, new Date(1000 * time).toLocaleTimeString("en-GB")) : "";
  return html("li", { class: kind }, clock, text);
}

let finished = false;

function draw(state) {
  finished = state.finished;
  document.title = `${state.round}/${state.rounds} · fedloom`;
  $("run").textContent = state.run;
  $("about").textContent = state.about;
  $("status").className = "";
  $("status").textContent = state.result || `Waiting for ${state.waiting_for}.`;
  $("progress").value = state.round / state.rounds;
  $("figures").replaceChildren(...figures(state));
  $("charts").replaceChildren(...CHARTS.flatMap((kind) => chart(state, ...kind)));
  $("withheld").hidden = !state.withheld;
  $("clients-section").hidden = $("timeline-section").hidden = Boolean(state.withheld);
  $("clients").replaceChildren(...clientRows(state));
  $("classes").replaceChildren(
    ...state.classes.slice(0, 20).map(({ name }, i) => html("li", {}, swatch(i, name), name)),
  );
  // The timeline follows the newest round, unless the reader has scrolled back.
  const strip = $("timeline").parentNode;
  const following = strip.scrollLeft + strip.clientWidth >= strip.scrollWidth - 5;
  $("timeline").replaceChildren(...timelineRows(state));
  if (following) strip.scrollLeft = strip.scrollWidth;
  $("log").replaceChildren(...state.lines.map(logLine).reverse());
}

function listen() {
  const source = new EventSource("state");
  source.onmessage = (message) => draw(JSON.parse(message.data));
  source.onerror = () => {
    source.close();
    setTimeout(listen, 1000);
    if (finished) return;
    $("status").className = "lost";
    $("status").textContent = "The server is not answering. This page goes on when it is back.";
  };
}
listen();
