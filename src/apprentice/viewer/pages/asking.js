// The charts of a run whose agent asks by its confidence. Each is a title, traces and an x axis.

import { GREY } from "./common.js";

const column = (rows, key) => rows.map((row) => row[key]);
const reference = (name, x, y, dash) => ({ name, x, y, mode: "lines", line: { color: GREY, width: 1.2, dash } });

function reliability({ reliability: bins }, name, color) {
  const total = bins.reduce((sum, bin) => sum + bin.n, 0);
  return {
    name,
    x: column(bins, "confidence"),
    y: column(bins, "outcome"),
    text: bins.map((bin) => `${bin.n} drafts`),
    mode: "lines+markers",
    line: { color },
    marker: { size: bins.map((bin) => 4 + 16 * Math.sqrt(bin.n / total)) },
  };
}

function curve({ curve: points }, key, name, color, dash) {
  return { name, x: column(points, "cost"), y: column(points, key), mode: "lines+markers", line: { color, dash } };
}

export function askingPlots(runs, colourOf, escaped) {
  const shown = runs
    .map((run, r) => ({ asking: run.summary.after?.asking, name: escaped(run.name), colour: colourOf(r) }))
    .filter(({ asking }) => asking?.reliability.length);
  if (!shown.length) return [];
  const bins = shown.map(({ asking, name, colour }) => reliability(asking, `${name}, off by ${asking.calibration_error.toFixed(3)}`, colour));
  const label = (name, what) => (runs.length > 1 ? `${name}, ${what}` : what);
  const curves = shown.flatMap(({ asking, name, colour }) => [
    curve(asking, "outcome", label(name, "score"), colour),
    curve(asking, "advice_rate", label(name, "advice rate"), colour, "longdash"),
    reference(label(name, "always ask"), column(asking.curve, "cost"), column(asking.curve, "always_ask"), "dash"),
    reference(label(name, "never ask"), column(asking.curve, "cost"), column(asking.curve, "never_ask"), "dot"),
  ]);
  return [
    ["Outcome against confidence", [...bins, reference("perfect", [0, 1], [0, 1], "dash")], "confidence"],
    ["Score against cost, estimated", curves, "cost of advice"],
  ];
}
