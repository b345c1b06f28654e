import { el, number, tone, turn } from "./common.js";

function credit(step, trained) {
  const chip = ([label, value]) => el(`span.pill.${tone(value)}`, label);
  return el(
    "div.credit",
    step.rewards.map(chip),
    trained && chip(step.advantage),
    step.confidence && el("span.pill", `confidence ${step.confidence}`),
    step.cut_off && el("span.pill.bad", "cut off"),
    step.action == null
      ? el("small", `${step.tokens} tokens`)
      : el(
          "details",
          el("summary", `${step.tokens} tokens`, { title: "Exactly what the model read and wrote" }),
          el("pre", step.kept > 0 && el("i", `[${step.kept} tokens as before]`), step.prompt, el("mark", step.action)),
        ),
  );
}

export function transcript(title, episode, trained) {
  return el(
    "article.card",
    el("h2", title, outcome(episode.outcome)),
    el("p.facts", episode.facts.join(" · ")),
    episode.turns.map((one) => turn(one, one.step && credit(one.step, trained))),
    episode.error && el("pre.bad", episode.error),
  );
}

export function outcome(value) {
  if (value == null) return el("span.pill", "unscored");
  return el(`span.pill.${value > 0 ? "good" : "bad"}`, number(value), { title: "Outcome" });
}
