import { el, number, signed, tone, turn, words } from "./common.js";

function credit(step, trained) {
  const chip = (name, value) => el(`span.pill.${tone(value)}`, `${name} ${signed(value)}`);
  const rewards = Object.entries(step.rewards).filter(([, value]) => value);
  return el(
    "div.credit",
    rewards.map(([name, value]) => chip(words(name), value)),
    trained && chip("advantage", step.advantage),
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
  const { steps, turns } = episode;
  const nodes = [];
  let next = 0;
  const stepsOutsideUpTo = (end) => {
    for (const step of steps.slice(next, end)) {
      const text = step.action ?? [step.text, ...step.called].join(" ");
      nodes.push(turn({ role: `${step.role}, in another context`, text }, credit(step, trained)));
    }
  };
  for (const one of turns) {
    if (one.step != null) {
      stepsOutsideUpTo(one.step);
      next = one.step + 1;
    }
    nodes.push(turn(one, one.step != null && credit(steps[one.step], trained)));
  }
  stepsOutsideUpTo(steps.length);
  const facts = Object.entries({ reward: episode.reward, ...episode.metrics });
  return el(
    "article.card",
    el("h2", title, outcome(episode.outcome)),
    el("p.facts", [words(episode.ending), ...facts.map(([name, value]) => `${name} ${number(value)}`)].join(" · ")),
    nodes,
    episode.error && el("pre.bad", episode.error),
  );
}

export function outcome(value) {
  if (value == null) return el("span.pill", "unscored");
  return el(`span.pill.${value > 0 ? "good" : "bad"}`, number(value), { title: "Outcome" });
}
