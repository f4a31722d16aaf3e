// What the sites have in common and what each gains: a table's columns, and training alone.

import { html } from "./elements.js";

const WAYS = ["together", "alone"];

const paragraphs = (texts, look) => texts.filter(Boolean).map((t) => html("p", { class: look }, t));
const lines = (texts) => texts.map((text) => html("div", {}, text));

export function columns({ terms, warnings }) {
  const entries = terms.flatMap(([term, text]) => [html("dt", {}, term), html("dd", {}, text)]);
  return [
    terms.length ? html("dl", {}, entries) : html("p", {}, "The sites are still to agree on them."),
    ...paragraphs(warnings, "warning"),
  ];
}

function table({ metrics, rows }) {
  const headers = ["site", "verdict", "model", ...metrics];
  const row = ({ site, verdict, firm, size, scores }) =>
    html(
      "tr", {},
      html("th", { scope: "row" }, html("div", {}, site), html("div", { class: "size" }, size)),
      html("td", { class: `verdict ${firm}`, "data-label": "verdict" }, verdict),
      html("td", { class: "ways" }, lines(WAYS)),
      scores.map((pair, i) => html("td", { class: "pair", "data-label": metrics[i] }, lines(pair))),
    );
  return html(
    "div", { class: "scroll", tabindex: 0, role: "group", "aria-label": "Each site's scores" },
    html(
      "table", { id: "sites" },
      html("thead", {}, html("tr", {}, headers.map((name) => html("th", {}, name)))),
      html("tbody", {}, rows.map(row)),
    ),
  );
}

export const together = (answer) => [
  html("p", {}, answer.text),
  ...paragraphs([answer.warning], "warning"),
  ...(answer.rows.length ? [table(answer)] : []),
  ...paragraphs(answer.notes, "note"),
];
