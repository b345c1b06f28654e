import { call, el, find, words } from "./common.js";
import { outcome, transcript } from "./transcript.js";

const ENDINGS = "finished cut_off out_of_turns out_of_context truncated timeout error".split(" ");
const STAGES = { untrained: "Untrained", before: "Before RL", after: "After RL" };
const PAGE = 200;

// A list with filters, beside a reader. Whichever request was made last is the one that is shown.
class Pane {
  constructor(id, fill) {
    [this.form, this.list, this.reader] = ["form", ".list", ".reader"].map((part) => find(`#${id} ${part}`));
    this.refill = () => {
      const search = (this.search = {});
      this.list.replaceChildren();
      return fill(this, () => search === this.search);
    };
    this.form.oninput = this.refill;
    this.form.onsubmit = (event) => event.preventDefault();
  }

  add(href, episode, note, ...pills) {
    const row = el("a.row", { href }, el("span", episode.question || "(no conversation)"), el("div", pills), el("small", note));
    this.list.append(row);
    this.mark(row);
    if (this.isBlank && this.list.checkVisibility()) location.replace(href);
    this.isBlank = false;
  }

  mark(row) {
    row.ariaCurrent = row.hash === location.hash ? "true" : null;
  }

  more(next) {
    const button = el("button", "More", { onclick: () => (button.remove(), next()) });
    this.list.append(button);
  }

  async read(place, columns) {
    this.list.querySelectorAll("a").forEach(this.mark);
    const key = place.length ? location.hash : null;
    if (key === this.reading) return;
    this.reading = key;
    const nodes = key ? await columns() : [];
    if (key === this.reading) this.reader.replaceChildren(...nodes);
  }
}

async function findEpisodes(pane, isCurrent, start = "") {
  const status = pane.list.appendChild(el("p.empty", "Searching…"));
  let shown = 0;
  do {
    const query = new URLSearchParams([...new FormData(pane.form), ["start", start]]);
    const { episodes, rest } = await call(`api/runs/${pane.run}/episodes?${query}`);
    if (!isCurrent()) return;
    for (const episode of episodes) {
      const note = `update ${episode.place[0]} · ${episode.task} · ${words(episode.ending)}`;
      pane.add(`#episodes/${pane.run}/${episode.place.join("/")}`, episode, note, outcome(episode.outcome));
    }
    pane.list.append(status);
    [shown, start] = [shown + episodes.length, rest];
  } while (start && shown < 50);
  status.textContent = "No episode matches.";
  if (pane.list.querySelector("a")) status.remove();
  if (start) pane.more(() => findEpisodes(pane, isCurrent, start));
}

async function findTasks(pane, isCurrent) {
  const stages = await call(`api/runs/${pane.run}/evaluations`);
  if (!isCurrent()) return;
  const before = stages.before ?? stages.untrained ?? [];
  const wanted = pane.form.elements.change.value;
  const change = (place) => Math.sign((stages.after?.[place].outcome ?? NaN) - (before[place].outcome ?? NaN));
  const places = [...before.keys()].filter((place) => !wanted || change(place) === +wanted);
  const addPage = () => {
    for (const place of places.splice(0, PAGE)) {
      const after = stages.after ? [" → ", outcome(stages.after[place].outcome)] : [];
      pane.add(`#evaluations/${pane.run}/${place}`, before[place], before[place].task, outcome(before[place].outcome), after);
    }
    if (places.length) pane.more(addPage);
  };
  if (!places.length) pane.list.append(el("p.empty", "No task matches."));
  addPage();
}

const episodes = new Pane("episodes", findEpisodes);
const evaluations = new Pane("evaluations", findTasks);
episodes.form.elements.ending.append(
  el("option", "Any ending", { value: "" }),
  ...ENDINGS.map((value) => el("option", words(value), { value })),
);

// New results refill a list, unless the reader has scrolled down in it.
function open(pane, run, version, place) {
  const isStale = run !== pane.run || !place.length || (version !== pane.version && !pane.list.scrollTop);
  Object.assign(pane, { run, isBlank: !place.length }, isStale && { version });
  return isStale && pane.refill();
}

export function showEpisodes(runs, run, place) {
  const group = async () => {
    const members = await call(`api/runs/${run}/episodes/${place.join("/")}`);
    const columns = members.map((member, n) => transcript(`Attempt ${n + 1} of ${members.length}`, member, true));
    const [chosen] = columns.splice(members.findIndex((member) => member.place === place[1]), 1);
    chosen.classList.add("chosen");
    return [chosen, ...columns];
  };
  return Promise.all([open(episodes, run, runs[run].metrics.length, place), episodes.read(place, group)]);
}

export function showEvaluations(runs, run, place) {
  const version = JSON.stringify(runs[run].summary);
  const stages = async () => {
    const found = await call(`api/runs/${run}/evaluations/${place[0]}`);
    return Object.entries(found).map(([stage, episode]) => transcript(STAGES[stage], episode, false));
  };
  if (version !== evaluations.version) evaluations.reading = undefined;
  return Promise.all([open(evaluations, run, version, place), evaluations.read(place, stages)]);
}
