import { el, number, signed, tone, words } from "./common.js";

export const STAGES = { untrained: "Untrained", before: "Before RL", after: "After RL" };
const COLUMNS = { ...STAGES, gain: "Gain from RL" };

export const baselines = (summary) => Object.entries(summary.after?.baselines ?? {});
export const sentence = (text) => text.split("`").map((part, n) => (n % 2 ? el("code", part) : part));

function figures(score, isGain) {
  const format = (value) => (isGain ? signed : number)(value, 3);
  const span = (...ends) => el("small", ends.map(format).join(" to "));
  if (score.incomplete && score.bounds) return [el("b.bad", "incomplete"), span(...score.bounds)];
  if (score.outcome == null) return score.withheld ? el("b.bad", "withheld") : "–";
  const isSure = isGain && (score.low > 0 || score.high < 0);
  return [el(`b.${isSure ? tone(score.outcome) : ""}`, format(score.outcome)), score.low != null && span(score.low, score.high)];
}

function cell(score, isGain) {
  if (!score) return el("td", "–");
  return el(
    "td",
    figures(score, isGain),
    score.failed > 0 && el("small", `${score.failed} failed, counted at ${number(score.floor ?? 0, 3)}`),
    score.unscored > 0 && el("small", `${score.unscored} unscored`),
  );
}

function rows({ name, settings, summary }, dot) {
  const stages = Object.keys(COLUMNS);
  const title = el("td", dot, el("b", name), el("small", `${settings.model.split("/").pop()} · ${settings.algorithm}`));
  const metrics = new Set(stages.flatMap((stage) => Object.keys(summary[stage]?.metrics ?? {})));
  const metric = (key) => stages.map((stage) => cell(summary[stage]?.metrics?.[key], stage === "gain"));
  const baseline = (score) => stages.map((stage) => (stage === "after" ? cell(score) : el("td")));
  return [
    el("tr", title, stages.map((stage) => cell(summary[stage], stage === "gain"))),
    ...[...metrics].map((key) => el("tr.detail", el("td", words(key)), metric(key))),
    ...baselines(summary).map(([key, score]) => el("tr.detail", el("td", `Baseline: ${words(key)}`), baseline(score))),
  ];
}

// What a reader must know before trusting a figure.
function notes({ name, summary }) {
  const named = [
    ...Object.entries(COLUMNS).map(([stage, label]) => [label, summary[stage]]),
    ...baselines(summary).map(([key, score]) => [key[0].toUpperCase() + words(key.slice(1)), score]),
  ];
  const said = named.flatMap(([label, score]) => [score?.withheld, score?.explanation].map((text) => [label, text]));
  const added = (summary.after?.notes ?? []).map((text) => [STAGES.after, text]);
  return [...said, ...added, ["Overlap", summary.overlap?.message]]
    .filter(([, text]) => text)
    .map(([label, text]) => el("p.note", el("b", `${name} · ${label}: `), sentence(text)));
}

export function scores(runs, colourOf) {
  const heads = ["Held-out tasks", ...Object.values(COLUMNS)].map((head) => el("th", head));
  const dot = (r) => runs.length > 1 && el("span", "● ", { style: `color: ${colourOf(r)}` });
  return [el("table", el("tr", heads), runs.map((run, r) => rows(run, dot(r)))), ...runs.flatMap(notes)];
}
