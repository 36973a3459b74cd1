// The status page. Agents supply what it shows, so every value is inserted as text and not HTML.

import { drawGraph } from "./graph.js";

const REFRESH_MS = 1500;
const MOST_ROWS = 1000;

const byId = (id) => document.getElementById(id);
const view = {
  scope: new URLSearchParams(location.search).get("scope"),
  chosen: null,
  overview: null,
  resource: null,
};
let timer;
let latestRefresh = 0;

function element(name, className, ...children) {
  const node = document.createElement(name);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function table(headings, rows) {
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  const body = rows.slice(0, MOST_ROWS).map((cells) => row("td", cells));
  const box = element("div", "scroll", element("table", "", row("th", headings), ...body));
  if (rows.length > MOST_ROWS) box.append(note(`${MOST_ROWS} of ${rows.length} are shown.`));
  return box;
}

const heading = (text) => element("h2", "", text);
const note = (text) => element("p", "muted", text);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const count = (number) => number.toLocaleString("en");
const labelsText = (labels) =>
  Object.entries(labels)
    .map(([name, value]) => `${name}=${value}`)
    .join(" ");

function bytes(number) {
  const power = Math.min(Math.floor(Math.log2(Math.max(number, 1)) / 10), 5);
  const unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power];
  return `${Number((number / 1024 ** power).toFixed(1))}\u00a0${unit}`;
}

function aliasButton(alias) {
  const button = element("button", "", alias);
  button.addEventListener("click", () => choose(alias));
  return button;
}

// Replaces the content of a section if it has changed, and keeps its scroll position.
function fill(id, ...children) {
  const section = byId(id);
  if (element("div", "", ...children).textContent === section.textContent) return;
  const offsets = [...section.querySelectorAll(".scroll")].map((box) => box.scrollTop);
  section.replaceChildren(...children);
  section.querySelectorAll(".scroll").forEach((box, i) => (box.scrollTop = offsets[i] ?? 0));
}

function showAgents(agents) {
  const rows = agents.map((agent) => {
    const counters = Object.values(agent.counters);
    return [
      aliasButton(agent.alias),
      agent.state,
      `${agent.host.name} (${agent.host.address})`,
      labelsText(agent.labels),
      agent.nics.map((nic) => nic.name + (nic.health === "AVAILABLE" ? "" : " (down)")).join(", "),
      `${count(agent.load.regions)} (${bytes(agent.load.registered_bytes)})`,
      bytes(sum(counters.map((each) => each.bytes_read + each.bytes_written))),
      count(sum(counters.flatMap((each) => Object.values(each.errors)))),
      agent.load.cpu_cores.toFixed(2),
      Object.keys(agent.status).length ? JSON.stringify(agent.status).slice(0, 200) : "",
    ];
  });
  const headings = ["Alias", "State", "Host", "Labels", "NICs", "Regions", "Moved", "Errors"];
  const content = rows.length ? table([...headings, "Cores", "Status"], rows) : note("None.");
  fill("agents", heading("Agents"), content);
}

function showDownLinks(links) {
  const rows = links
    .filter((link) => link.state === "down")
    .map((link) => [...link.agents.map(aliasButton), link.reason]);
  const content = rows.length ? table(["Agent", "Peer", "Why"], rows) : note("None.");
  fill("down-links", heading("Links that are down"), content);
}

function showRules(rules) {
  const rows = rules.map(({ rule, selected, selected_to, problem }) => [
    rule.kind,
    `${labelsText(rule.select ?? {}) || "everyone"} (${selected})`,
    rule.to ? `${labelsText(rule.to)} (${selected_to})` : "",
    rule.transport ?? "any",
    problem ?? "",
  ]);
  const content = rows.length
    ? table(["Kind", "Select", "To", "Transport", "Note"], rows)
    : note("None is declared; see `ctrlplane topology apply`.");
  fill("rules", heading("Topology"), content);
}

function showDetail(resource) {
  byId("detail").hidden = !view.chosen;
  if (!resource || resource.alias !== view.chosen) {
    fill("detail", heading(view.chosen ?? ""), note("No agent holds this alias."));
    return;
  }
  const { cpus, memory_bytes, gpus } = resource.capabilities;
  const ports = resource.nics.flatMap((nic) =>
    nic.ports.map((port) => [
      `${nic.name}:${port.port}`,
      port.link_type,
      nic.reason ?? port.state,
      String(port.mtu ?? ""),
      port.gid ?? "",
    ]),
  );
  const regions = Object.values(resource.regions).map((region) => [
    region.name,
    region.dtype ?? "bytes",
    region.shape?.join(" × ") ?? "",
    bytes(region.nbytes),
    region.access,
  ]);
  fill(
    "detail",
    heading(resource.alias),
    note([`${cpus} CPUs`, bytes(memory_bytes), ...gpus, resource.transports.join(", ")].join(" · ")),
    table(["NIC", "Link", "State", "MTU", "GID"], ports),
    regions.length ? table(["Region", "Dtype", "Shape", "Size", "Access"], regions) : note("No regions."),
  );
}

function showHeader({ scopes, agents, topology, jobs }) {
  const names = [...new Set([view.scope, ...scopes])].sort();
  fill("scope", ...names.map((name) => new Option(name, name)));
  byId("scope").value = view.scope;
  const parts = [
    `${count(agents.length)} agent${agents.length === 1 ? "" : "s"}`,
    `${count(topology.up)} of ${count(topology.wanted)} links up`,
    ...["pending", "running", "failed"]
      .filter((state) => jobs[state])
      .map((state) => `${count(jobs[state])} ${state}`),
  ];
  byId("summary").textContent = parts.join(" · ");
  const total = topology.wanted + topology.unwanted;
  byId("sampled").textContent =
    topology.links.length < total
      ? `An even sample of ${count(topology.links.length)} of the ${count(total)} links is drawn.`
      : "";
}

function show() {
  if (!view.overview) return;
  const { agents, topology } = view.overview;
  const wanted = byId("filter").value.trim().toLowerCase();
  const matching = agents.filter(({ alias, host, labels }) =>
    `${alias} ${host.name} ${host.address} ${labelsText(labels)}`.toLowerCase().includes(wanted),
  );
  const aliases = new Set(matching.map((agent) => agent.alias));
  const matches = (alias) => !wanted || aliases.has(alias);
  const inFocus = (link) => (view.chosen ? link.agents.includes(view.chosen) : link.agents.some(matches));
  document.querySelector("main").hidden = false;
  showHeader(view.overview);
  drawGraph(byId("graph"), agents, topology.links, { chosen: view.chosen, matches, choose });
  showDetail(view.resource);
  showDownLinks(topology.links.filter(inFocus));
  showRules(topology.rules);
  showAgents(matching);
}

async function getJson(path, query) {
  const token = sessionStorage.getItem("token");
  const utf8 = token && String.fromCharCode(...new TextEncoder().encode(token));
  const response = await fetch(`${path}?${new URLSearchParams(query)}`, {
    headers: token ? { Authorization: `Bearer ${utf8}` } : {},
    signal: AbortSignal.timeout(10_000),
  });
  byId("login").hidden = response.status !== 401;
  const body = await response.json();
  if (!response.ok) throw new Error(body.message);
  return body;
}

async function refresh() {
  clearTimeout(timer);
  const serial = ++latestRefresh;
  let message = "";
  try {
    let scope = view.scope ?? "default";
    let overview = await getJson("v1/overview", { scope });
    if (view.scope === null && overview.scopes.length && !overview.scopes.includes(scope)) {
      scope = overview.scopes[0];
      overview = await getJson("v1/overview", { scope });
    }
    const found = view.chosen && (await getJson("v1/resource", { scope, alias: view.chosen }));
    if (serial !== latestRefresh) return;
    Object.assign(view, { scope, overview, resource: found?.resource });
    show();
  } catch (error) {
    message = view.overview ? `This is out of date. The control plane: ${error.message}` : error.message;
  }
  if (serial !== latestRefresh) return;
  byId("error").textContent = message;
  byId("error").hidden = !message;
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

function choose(alias) {
  view.chosen = view.chosen === alias ? null : alias;
  byId("mesh").scrollIntoView({ block: "nearest" });
  refresh();
}

byId("filter").addEventListener("input", show);
byId("scope").addEventListener("change", ({ target }) => {
  Object.assign(view, { scope: target.value, chosen: null });
  history.replaceState(null, "", `?${new URLSearchParams({ scope: view.scope })}`);
  refresh();
});
byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
  refresh();
});
document.addEventListener("visibilitychange", refresh);
refresh();
