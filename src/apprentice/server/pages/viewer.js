import { call, find, keepUp, el } from "./common.js";
import { showCurves } from "./curves.js";
import { showEpisodes, showEvaluations } from "./episodes.js";

const TABS = { curves: showCurves, episodes: showEpisodes, evaluations: showEvaluations };
let overview;

// The address is #tab/run/..., so that any episode can be linked to.
function route() {
  const [name, run = 0, ...place] = location.hash.slice(1).split("/");
  const tab = Object.hasOwn(TABS, name) ? name : "curves";
  return { tab, run: overview.runs[+run] ? +run : 0, place: place.map(Number) };
}

function show() {
  if (!overview) return;
  const { tab, run, place } = route();
  for (const main of document.querySelectorAll("main")) main.hidden = main.id !== tab;
  for (const link of document.querySelectorAll("nav a")) {
    const [name] = link.hash.slice(1).split("/");
    Object.assign(link, { hash: `${name}/${run}`, ariaCurrent: name === tab ? "page" : null });
  }
  const { name, settings, metrics } = overview.runs[run];
  const several = overview.runs.length > 1;
  Object.assign(find("#run"), { value: run, hidden: !several || tab === "curves" });
  const progress = `${name} · update ${metrics.length} of ${settings.updates}`;
  find("#status").textContent = several && tab === "curves" ? `${overview.runs.length} runs` : progress;
  return TABS[tab](overview.runs, run, place);
}

async function refresh() {
  const latest = await call(`api/runs?known=${overview?.version ?? ""}`);
  if (!latest) return;
  if (!overview) find("#run").append(...latest.runs.map((run, value) => el("option", run.name, { value })));
  overview = latest;
  await show();
}

find("#run").onchange = (event) => (location.hash = `${route().tab}/${event.target.value}`);
addEventListener("hashchange", show);
keepUp(refresh, 2);
