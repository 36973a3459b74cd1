// Keeps the status page up to date, and handles what the reader does.

import { Forbidden, TokenNeeded, call, setToken } from "./api.js";
import { detail } from "./detail.js";
import { byId, element, update } from "./dom.js";
import { age, count } from "./format.js";
import { drawGraph } from "./graph.js";
import { RegionSearch, regionsOf } from "./regions.js";
import * as sections from "./sections.js";

const REFRESH_MS = 1500;
const TYPING_MS = 120;
const STALE_MS = 5000;
const LONGEST_CLICK_MS = 3000;
const MOST_ROWS = 100_000;
const FEW_REGIONS = 1000;
const SECTIONS = {
  lost: sections.lost,
  "down-links": sections.downLinks,
  events: sections.events,
  agents: sections.agents,
  links: sections.links,
  errors: sections.errors,
  weights: sections.weights,
  jobs: sections.jobs,
  rules: sections.rules,
};

const view = {
  scope: new URLSearchParams(location.search).get("scope") || null,
  chosen: null,
  search: "", // within the selected agent
  linksBy: "latency",
  rows: {}, // how many rows each table may have, where the reader has asked for more
  detailRows: {},
  regions: null, // of the selected agent
  regionSearch: null, // of the whole scope
  data: null, // the latest response, which is always of `scope`
  scopes: [],
};
let receivedAt = 0;
let tookMs = 0;
let failure = "";
let pressedAt = -Infinity;
let timer;
let request = new AbortController();

function show() {
  const { data, chosen } = view;
  const names = [...new Set([view.scope, ...view.scopes])].filter(Boolean).sort();
  update(byId("scope"), names.map((name) => element("option", { value: name, "data-key": name }, name)));
  if (view.scope && byId("scope").value !== view.scope) byId("scope").value = view.scope;
  showAge();
  document.querySelector("main").hidden = !data;
  document.title = [data?.counts.lost && `${data.counts.lost} lost`, view.scope, "meshrdma"].filter(Boolean).join(" · ");
  if (!data) {
    for (const id of ["summary", "graph", "detail-body", "found-regions", ...Object.keys(SECTIONS)]) byId(id).replaceChildren();
    return;
  }
  update(byId("summary"), sections.summary(data));
  // Nothing may move between the press and the release of a click.
  if (performance.now() - pressedAt < LONGEST_CLICK_MS) return;
  for (const [id, build] of Object.entries(SECTIONS)) update(byId(id), build(data, view));
  update(byId("found-regions"), view.regionSearch?.table());
  const drawn = data.topology.links;
  update(byId("graph"), drawGraph(data.nodes, drawn, chosen));
  const sampled = `An even sample of ${count(drawn.length)} of the ${count(data.links_in_focus)} links is drawn.`;
  update(byId("sampled"), drawn.length < data.links_in_focus && sampled);
  byId("detail").hidden = !chosen;
  if (chosen && data.detail?.alias === chosen) update(byId("detail-body"), detail(data, view));
}

// This also runs on a timer, since a server that hangs gives no error for a long time.
function showAge() {
  const elapsed = Date.now() - receivedAt;
  const isStale = Boolean(view.data) && (failure !== "" || elapsed > STALE_MS + 3 * tookMs);
  const cause = failure ? `The control plane: ${failure}` : "The control plane has not answered yet.";
  const text = isStale ? `This is out of date: it is ${age(elapsed / 1000)} old. ${cause}` : failure && cause;
  document.body.classList.toggle("stale", isStale);
  byId("error").hidden = !text;
  update(byId("error"), text);
}

async function fetchDashboard(signal) {
  const body = { filter: byId("filter").value.toWellFormed(), alias: view.chosen, links_by: view.linksBy, rows: view.rows };
  const of = (scope) => call("v1/dashboard", { ...body, scope }, signal);
  const data = await of(view.scope ?? undefined); // The server picks the token's scope, or "default".
  const choices = data.scopes.slice(0, data.active_scopes || Infinity);
  return view.scope === null && choices.length && !choices.includes(data.scope) ? of(choices[0]) : data;
}

// An agent may have a million regions, so a long list is fetched again only if its totals change.
async function fetchRegions({ scope, detail: agent }, signal) {
  if (!agent?.summary) return null;
  const { regions, registered_bytes } = agent.summary.load;
  const totals = `${regions} ${registered_bytes}`;
  if (regions > FEW_REGIONS && view.regions?.totals === totals) return view.regions;
  return { totals, rows: await regionsOf(scope, agent.alias, signal) };
}

function endRegionSearch() {
  view.regionSearch?.stop();
  view.regionSearch = null;
}

function refreshIn(delay) {
  clearTimeout(timer);
  request.abort();
  if (byId("login").hidden) timer = setTimeout(refresh, delay);
}

async function refresh() {
  const { signal } = (request = new AbortController());
  const startedAt = Date.now();
  try {
    const data = await fetchDashboard(signal);
    const regions = await fetchRegions(data, signal);
    if (signal.aborted) return;
    // While no scope has anything, the page goes on looking for one.
    const scope = view.scope ?? (data.scopes.length ? data.scope : null);
    Object.assign(view, { data, regions, scope, scopes: [data.scope, ...data.scopes] });
    [receivedAt, tookMs, failure] = [Date.now(), Date.now() - startedAt, ""];
  } catch (error) {
    if (signal.aborted) return;
    if (error instanceof TokenNeeded) return askForToken(error.message);
    if (error instanceof Forbidden && view.scope !== null) return showScope(null);
    failure = error.message;
  }
  // A large fleet takes the server longer, so it is asked less often.
  if (!document.hidden) refreshIn(Math.max(REFRESH_MS, Math.min(2 * tookMs, 10_000)));
  show();
}

function askForToken(refusal) {
  endRegionSearch();
  Object.assign(view, { data: null, scopes: [] });
  failure = "";
  show();
  byId("refusal").textContent = refusal;
  byId("login").hidden = false;
  byId("token").value = "";
  byId("token").focus();
}

/** With null, the page finds a scope by itself. */
function showScope(scope) {
  endRegionSearch();
  Object.assign(view, { scope, data: null, rows: {} });
  history.replaceState(null, "", scope === null ? location.pathname : `?${new URLSearchParams({ scope })}`);
  choose(null);
  refreshIn(0);
}

function choose(alias) {
  Object.assign(view, { chosen: alias, regions: null, search: "", detailRows: {} });
  byId("search").value = "";
  byId("detail-name").textContent = alias;
  byId("detail-body").replaceChildren();
  show();
  if (alias) byId("detail").scrollIntoView({ block: "center" });
}

function onClick(event) {
  pressedAt = -Infinity;
  const target = event.target.closest("[data-alias], [data-action]");
  if (!target) return;
  event.preventDefault();
  const { alias, action, name, shown } = target.dataset;
  // A drag that selects part of an alias also ends in a click.
  const selection = getSelection();
  if (alias && event.detail && !selection.isCollapsed && target.contains(selection.anchorNode)) return;
  if (action === "more") {
    const limit = Math.min(5 * shown, MOST_ROWS);
    if (target.closest("#regions")) view.regionSearch.limit = limit;
    else (target.closest("#detail") ? view.detailRows : view.rows)[name] = limit;
  } else if (action === "rank") view.linksBy = name;
  else choose(action === "close" || alias === view.chosen ? null : alias);
  refreshIn(0);
}

const main = document.querySelector("main");
main.addEventListener("click", onClick);
main.addEventListener("keydown", (event) => {
  if (event.target.matches(".alias") && ["Enter", " "].includes(event.key)) onClick(event);
});
main.addEventListener("pointerdown", () => (pressedAt = performance.now()));
for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => (pressedAt = -Infinity));
byId("filter").addEventListener("input", () => refreshIn(TYPING_MS));
byId("search").addEventListener("input", ({ target }) => {
  view.search = target.value;
  show();
});
byId("regions").addEventListener("submit", (event) => {
  event.preventDefault();
  endRegionSearch();
  view.regionSearch = new RegionSearch(view.data);
  view.regionSearch.run(view.data.scope, byId("region-query").value).then(show);
  show();
});
byId("scope").addEventListener("change", ({ target }) => showScope(target.value));
byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  try {
    setToken(byId("token").value.trim());
  } catch (error) {
    return askForToken(error.message);
  }
  byId("login").hidden = true;
  refreshIn(0);
});
document.addEventListener("visibilitychange", () => document.hidden || refreshIn(0));
setInterval(showAge, 500);
refresh();
