import { el, find, number, signed, tone, words } from "./common.js";

const COLOURS = ["#3b6fe0", "#e0803b", "#2a9d78", "#b45bc7", "#d14d5f", "#8a8f3c", "#3ba7c7"];
const colourOf = (place) => COLOURS[place % COLOURS.length];
const cards = new Map();

const pick = (...names) => (row) => Object.fromEntries(names.map((name) => [name, row[name]]));
const shares = (counts, total) =>
  Object.fromEntries(Object.entries(counts).map(([name, count]) => [name, count / total]));

// Each chart takes its lines from an update's metrics. With `zero`, a missing value is one.
const CHARTS = [
  { title: "Outcome", lines: pick("outcome", "validation") },
  { title: "Reward an episode", lines: (row) => row.rewards, zero: true },
  { title: "Share of endings", lines: (row) => shares(row.endings, row.episodes), zero: true },
  { title: "Metrics", lines: (row) => row.metrics },
  { title: "Behaviour", lines: pick("tool_use", "signal", "cut_off") },
  { title: "Nats a token", lines: pick("entropy", "kl") },
  { title: "Seconds an update", lines: (row) => ({ total: row.seconds, sampling: row.seconds_sampling }) },
  { title: "Grad norm", lines: pick("grad_norm") },
  { title: "Logprob gap", lines: pick("logprob_gap") },
];

// Plotly reads a few HTML tags in names.
const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");

// One run has a chart's lines together. Several have a chart for each line, and a colour each.
function plots(chart, runs) {
  const rows = runs.map((run) => run.metrics.map(chart.lines));
  const present = (values) => Object.keys(values).filter((name) => values[name] != null);
  const names = [...new Set(rows.flat().flatMap(present))];
  const trace = (r, name, label, colour) => ({
    x: runs[r].metrics.map((row) => row.update),
    y: rows[r].map((values) => values[name] ?? (chart.zero ? 0 : null)),
    name: escaped(label),
    mode: name === "validation" || rows[r].length < 3 ? "lines+markers" : "lines",
    connectgaps: true,
    line: { color: colourOf(colour), width: 1.8 },
  });
  if (runs.length === 1) {
    return names.length ? [[chart.title, names.map((name, n) => trace(0, name, words(name), n))]] : [];
  }
  return names.map((name) => [
    words(name) === chart.title.toLowerCase() ? chart.title : `${chart.title}: ${words(name)}`,
    runs.map((run, r) => trace(r, name, run.name, r)),
  ]);
}

function draw(node, data, runs) {
  const style = getComputedStyle(document.body);
  const colour = (name) => style.getPropertyValue(name);
  const axis = { gridcolor: colour("--line"), zerolinecolor: colour("--line"), automargin: true };
  const updates = Math.max(...runs.map((run) => run.metrics.length));
  const layout = {
    margin: { l: 36, r: 8, t: 10, b: 24 },
    font: { family: style.fontFamily, size: 11, color: colour("--soft") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    xaxis: { ...axis, showgrid: false, dtick: updates < 8 ? 1 : undefined },
    yaxis: { ...axis, rangemode: "tozero", exponentformat: "e", hoverformat: ".3~g" },
    showlegend: runs.length === 1,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    hovermode: "x unified",
    hoverlabel: { bgcolor: colour("--card") },
    uirevision: "kept",
  };
  Plotly.react(node, data, layout, { displayModeBar: false, responsive: true });
}

function score(value, format = number, kind = "") {
  if (value?.outcome == null) return el("td", "–");
  const span = value.low == null ? "" : `${format(value.low, 3)} to ${format(value.high, 3)}`;
  return el("td", el(`b.${kind}`, format(value.outcome, 3)), el("small", span));
}

function scores(runs) {
  const heads = ["Held-out tasks", "Untrained", "Before RL", "After RL", "Gain from RL"];
  const rows = runs.map(({ name, settings, summary: { untrained, before, after, gain } }, r) =>
    el(
      "tr",
      el("td", runs.length > 1 && el("span", "● ", { style: `color: ${colourOf(r)}` }), el("b", name), el("small", `${settings.model.split("/").pop()} · ${settings.algorithm}`)),
      [untrained, before, after].map((value) => score(value)),
      score(gain, signed, gain?.low > 0 || gain?.high < 0 ? tone(gain.outcome) : ""),
    ),
  );
  return el("table", el("tr", heads.map((head) => el("th", head))), rows);
}

function findings({ name, metrics }, run) {
  return metrics.flatMap(({ update, findings = [] }) =>
    findings.map(({ message, episodes }) =>
      el(
        "p.finding",
        el("b", `${name}, update ${update}. `),
        message.split("`").map((part, n) => (n % 2 ? el("code", part) : part)),
        episodes.map((place, n) => [" ", el("a", `Example ${n + 1}`, { href: `#episodes/${run}/${update}/${place}` })]),
      ),
    ),
  );
}

export function showCurves(runs) {
  find("#scores").replaceChildren(scores(runs));
  find("#findings").replaceChildren(...runs.flatMap(findings));
  const wanted = CHARTS.flatMap((chart) => plots(chart, runs));
  for (const [title] of wanted) {
    if (!cards.has(title)) cards.set(title, el("div.card", el("h2", title), el("div.plot")));
  }
  // Every card takes its place first, so that each plot finds its final width.
  find("#charts").replaceChildren(...wanted.map(([title]) => cards.get(title)));
  for (const [title, data] of wanted) draw(cards.get(title).lastChild, data, runs);
}
