import { call, el, find, words } from "./common.js";
import { STAGES } from "./scores.js";
import { outcome, transcript } from "./transcript.js";

const ENDINGS = "finished cut_off out_of_turns out_of_context truncated timeout error".split(" ");
const PAGE = 200;

// A list with filters, beside a reader. Whichever request was made last is the one that is shown.
class Pane {
  constructor(id, fill) {
    [this.form, this.list, this.reader] = ["form", ".list", ".reader"].map((part) => find(`#${id} ${part}`));
    this.fill = fill;
    this.form.oninput = () => this.refill();
    this.form.onsubmit = (event) => event.preventDefault();
  }

  // New results refill the list, unless the reader has scrolled down in it.
  open(run, version, place) {
    const isStale = run !== this.run || !place.length || (version !== this.version && !this.list.scrollTop);
    Object.assign(this, { run, isBlank: !place.length }, isStale && { version });
    if (isStale) this.refill();
    this.list.querySelectorAll("a").forEach(this.mark);
  }

  refill() {
    this.search = {};
    this.list.replaceChildren();
    this.extend(this.fill);
  }

  async extend(fill) {
    const { search } = this;
    try {
      await fill(this, () => search === this.search);
    } catch (error) {
      if (search !== this.search) return;
      this.version = undefined;
      this.list.replaceChildren(el("p.empty.bad", error.message, { role: "alert" }));
    }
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
    const button = el("button", "More", { onclick: () => (button.remove(), this.extend(next)) });
    this.list.append(button);
  }

  clear() {
    this.reading = this.path = this.shown = undefined;
    this.reader.replaceChildren();
  }

  // The same episode is redrawn only if it has changed, so that what was unfolded stays so.
  async read(path, columns) {
    if (path !== this.path) this.clear();
    const reading = (this.reading = {});
    this.path = path;
    try {
      const found = await call(path);
      if (reading !== this.reading || JSON.stringify(found) === this.shown) return;
      this.shown = JSON.stringify(found);
      this.reader.replaceChildren(...columns(found));
    } catch (error) {
      if (reading === this.reading) this.clear();
      throw error;
    }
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
  const change = (place) => Math.sign((stages.after?.[place]?.outcome ?? NaN) - (before[place].outcome ?? NaN));
  const places = [...before.keys()].filter((place) => !wanted || change(place) === +wanted);
  const addPage = () => {
    for (const place of places.splice(0, PAGE)) {
      const after = stages.after ? [" → ", outcome(stages.after[place]?.outcome)] : [];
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

export function clearReaders() {
  for (const pane of [episodes, evaluations]) pane.clear();
}

export function showEpisodes({ key, metrics }, place) {
  episodes.open(key, metrics.length, place);
  if (!place.length) return episodes.clear();
  return episodes.read(`api/runs/${key}/episodes/${place.join("/")}`, (members) => {
    const columns = members.map((member, n) => transcript(`Attempt ${n + 1} of ${members.length}`, member, true));
    const [chosen] = columns.splice(members.findIndex((member) => member.place === place[1]), 1);
    chosen.classList.add("chosen");
    return [chosen, ...columns];
  });
}

export function showEvaluations({ key, summary }, place) {
  evaluations.open(key, JSON.stringify(summary), place);
  if (!place.length) return evaluations.clear();
  return evaluations.read(`api/runs/${key}/evaluations/${place[0]}`, (found) =>
    Object.entries(found).map(([stage, episode]) => transcript(STAGES[stage], episode, false)),
  );
}
