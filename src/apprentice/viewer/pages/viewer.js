import { call, complain, find, keepUp, el } from "./common.js";
import { showCurves } from "./curves.js";
import { clearReaders, showEpisodes, showEvaluations } from "./episodes.js";

// The address is #tab/run/numbers, so that any episode can be linked to.
const TABS = {
  curves: { numbers: 0, show: () => showCurves(overview.runs) },
  episodes: { numbers: 2, show: showEpisodes },
  evaluations: { numbers: 1, show: showEvaluations },
};
let overview, showing, failure;

function route() {
  const [name, key, ...place] = location.hash.slice(1).split("/");
  const tab = name || "curves";
  const isPage = Object.hasOwn(TABS, tab) && [0, TABS[tab].numbers].includes(place.length);
  if (!isPage || !place.every((part) => /^\d+$/.test(part))) return { fault: "There is no such page." };
  const run = key || place.length ? overview.runs.find((one) => one.key === key) : overview.runs[0];
  if (!run) return { tab, fault: "There is no such run among those that the viewer was given." };
  return { tab, run, place: place.map(Number) };
}

function showHeader({ tab, run }) {
  for (const link of document.querySelectorAll("nav a")) {
    const [name] = link.hash.slice(1).split("/");
    Object.assign(link, { hash: run ? `${name}/${run.key}` : name, ariaCurrent: name === tab ? "page" : null });
  }
  const several = overview.runs.length > 1;
  Object.assign(find("#run"), { value: run?.key ?? "", hidden: !several || !tab || tab === "curves" });
  const progress = run ? `${run.name} · update ${run.metrics.length} of ${run.settings.updates}` : "";
  find("#status").textContent = several && tab === "curves" ? `${overview.runs.length} runs` : progress;
}

async function draw() {
  const { tab, run, place, fault } = route();
  for (const main of document.querySelectorAll("main")) main.hidden = !run || main.id !== tab;
  showHeader({ tab, run });
  if (run) return TABS[tab].show(run, place);
  clearReaders();
  throw new Error(fault);
}

// Only the latest attempt may report, and its error stays up until another attempt succeeds.
async function show() {
  const attempt = (showing = {});
  const error = await draw().then(() => null, (error) => error);
  if (attempt !== showing) return;
  showing = null;
  complain((failure = error));
}

async function refresh() {
  const latest = await call(`api/runs?known=${overview?.version ?? ""}`);
  if (latest) {
    const options = latest.runs.map(({ name, key }) => el("option", name, { value: key }));
    const listed = (nodes) => JSON.stringify([...nodes].map(({ text, value }) => [text, value]));
    if (listed(options) !== listed(find("#run").options)) find("#run").replaceChildren(...options);
    overview = latest;
  }
  if (latest || (failure && !showing)) await show();
  if (failure) throw failure;
}

find("#run").onchange = (event) => (location.hash = `${route().tab}/${event.target.value}`);
addEventListener("hashchange", () => {
  if (!overview) return;
  complain((failure = null));
  show();
});
keepUp(refresh, 2);
