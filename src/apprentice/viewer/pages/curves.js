import { askingPlots } from "./asking.js";
import { GREY, el, find, words } from "./common.js";
import { baselines, scores, sentence } from "./scores.js";

const COLOURS = ["#3b6fe0", "#e0803b", "#2a9d78", "#b45bc7", "#d14d5f", "#8a8f3c", "#3ba7c7"];
const colourOf = (place) => COLOURS[place % COLOURS.length];
const BASELINE_DASHES = ["dash", "dot"];
const cards = new Map();

const pick = (...names) => (row) => Object.fromEntries(names.map((name) => [name, row[name]]));
const shares = (counts, total) =>
  Object.fromEntries(Object.entries(counts).map(([name, count]) => [name, count / total]));

// The mean of an incomplete score could mislead, so it is not drawn.
const mean = (score) => (score?.incomplete ? null : score?.outcome);

// A score's points at the start of RL and at its end.
const ends = ({ summary: { before, after }, metrics }, value) => [
  [0, value(before)],
  [after?.update ?? metrics.length, value(after)],
];

function heldOutOutcome(run) {
  const title = "Held-out outcome";
  const level = ([name, score], n) => ({ name, title, dash: BASELINE_DASHES[n % 2], points: ends(run, () => mean(score)) });
  return [{ name: "held-out outcome", title, like: "outcome", points: ends(run, mean) }, ...baselines(run.summary).map(level)];
}

function heldOutMetrics(run) {
  const names = Object.keys({ ...run.summary.before?.metrics, ...run.summary.after?.metrics });
  return names.map((name) => ({ name: `held-out ${name}`, like: name, points: ends(run, (score) => mean(score?.metrics?.[name])) }));
}

// Each chart takes its lines from an update's metrics. With `zero`, a missing value is one.
// `start` has values at update 0. A `heldOut` line has the colour of the line that it is `like`.
const CHARTS = [
  { title: "Outcome", lines: pick("outcome", "validation"), start: (before) => ({ validation: before?.validation }), heldOut: heldOutOutcome },
  { title: "Reward an episode", lines: (row) => row.rewards, zero: true },
  { title: "Share of endings", lines: (row) => shares(row.endings, row.episodes), zero: true },
  { title: "Metrics", lines: (row) => row.metrics, heldOut: heldOutMetrics },
  { title: "Behaviour", lines: pick("tool_use", "signal", "cut_off") },
  { title: "Nats a token", lines: pick("entropy", "kl") },
  { title: "Seconds an update", lines: (row) => ({ total: row.seconds, sampling: row.seconds_sampling }) },
  { title: "Grad norm", lines: pick("grad_norm") },
  { title: "Logprob gap", lines: pick("logprob_gap") },
];

// Plotly reads a few HTML tags in names.
const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");

function linesOf(chart, run, names) {
  const rows = run.metrics.map((row) => [row.update, chart.lines(row)]);
  if (chart.start) rows.unshift([0, chart.start(run.summary.before)]);
  const trained = [...new Set([...names, ...Object.keys(rows[0]?.[1] ?? {})])].map((name) => ({
    name,
    points: rows.map(([update, values]) => [update, values[name] ?? (chart.zero ? 0 : null)]),
  }));
  return [...trained, ...(chart.heldOut?.(run) ?? [])]
    .map((line) => ({ ...line, points: line.points.filter(([, value]) => value != null) }))
    .filter((line) => line.points.length);
}

function trace({ name, points, like, dash }, label, color) {
  const isSparse = name === "validation" || points.length < 3;
  return {
    x: points.map(([update]) => update),
    y: points.map(([, value]) => value),
    name: escaped(label),
    mode: isSparse && !dash ? "lines+markers" : "lines",
    line: { color, width: like || dash ? 1.2 : 1.8, dash: like ? "longdash" : dash },
    marker: like ? { symbol: "diamond", size: 9 } : {},
  };
}

// One run has a chart's lines together. Several have a chart for each line, and a colour each.
function plots(chart, runs) {
  const names = new Set(runs.flatMap((run) => run.metrics.flatMap((row) => Object.keys(chart.lines(row)))));
  if (runs.length === 1) {
    const lines = linesOf(chart, runs[0], names);
    const kinds = [...new Set(lines.map(({ name, like }) => like ?? name))];
    const colour = ({ name, like, dash }) => (dash ? GREY : colourOf(kinds.indexOf(like ?? name)));
    return lines.length ? [[chart.title, lines.map((line) => trace(line, words(line.name), colour(line)))]] : [];
  }
  const traces = new Map();
  runs.forEach((run, r) => {
    for (const line of linesOf(chart, run, names)) {
      const name = words(line.name);
      const title = line.title ?? (name === chart.title.toLowerCase() ? chart.title : `${chart.title}: ${name}`);
      const label = line.dash ? `${run.name}, ${name}` : run.name;
      traces.set(title, [...(traces.get(title) ?? []), trace(line, label, colourOf(r))]);
    }
  });
  return [...traces];
}

function draw(node, data, runs, across) {
  const style = getComputedStyle(document.body);
  const colour = (name) => style.getPropertyValue(name);
  const axis = { gridcolor: colour("--line"), zerolinecolor: colour("--line"), automargin: true };
  const updates = Math.max(...runs.map((run) => run.metrics.length));
  const layout = {
    margin: { l: 36, r: 8, t: 10, b: 24 },
    font: { family: style.fontFamily, size: 11, color: colour("--soft") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    xaxis: { ...axis, showgrid: false, title: { text: across }, dtick: updates < 8 && !across ? 1 : undefined },
    yaxis: { ...axis, rangemode: "tozero", exponentformat: "e", hoverformat: ".3~g" },
    showlegend: runs.length === 1 || data.some(({ line }) => BASELINE_DASHES.includes(line.dash)),
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    hovermode: "x unified",
    hoverlabel: { bgcolor: colour("--card") },
    uirevision: "kept",
  };
  Plotly.react(node, data, layout, { displayModeBar: false, responsive: true });
}

function findings({ key, name, metrics }) {
  return metrics.flatMap(({ update, findings = [] }) =>
    findings.map(({ message, episodes }) =>
      el(
        "p.finding",
        el("b", `${name}, update ${update}. `),
        sentence(message),
        episodes.map((place, n) => [" ", el("a", `Example ${n + 1}`, { href: `#episodes/${key}/${update}/${place}` })]),
      ),
    ),
  );
}

export function showCurves(runs) {
  find("#scores").replaceChildren(...scores(runs, colourOf));
  find("#findings").replaceChildren(...runs.flatMap(findings));
  const wanted = [...CHARTS.flatMap((chart) => plots(chart, runs)), ...askingPlots(runs, colourOf, escaped)];
  for (const [title] of wanted) {
    if (!cards.has(title)) cards.set(title, el("div.card", el("h2", title), el("div.plot")));
  }
  // Every card takes its place first, so that each plot finds its final width.
  find("#charts").replaceChildren(...wanted.map(([title]) => cards.get(title)));
  for (const [title, data, across] of wanted) draw(cards.get(title).lastChild, data, runs, across);
}
