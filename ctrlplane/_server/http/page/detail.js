// The selected agent: all its links, its devices, its whole status, its regions and its history.

import { element } from "./dom.js";
import { bytes, labelsText, plural } from "./format.js";
import { REGION_HEADINGS, matcher } from "./regions.js";
import { historyTable, staleNote, stateTag, trafficColumns } from "./sections.js";
import { aliasButton, note, styled, titledTable } from "./table.js";

const ROWS_AT_FIRST = 1000;

/** Lists each value in a status under its path, such as `loader.shards[2]`. */
function leaves(value, path) {
  const entries = value !== null && typeof value === "object" ? Object.entries(value) : [];
  if (!entries.length) return path ? [[path, typeof value === "string" ? value : JSON.stringify(value)]] : [];
  const key = (name) => (/^[^.["]+$/.test(name) ? name : JSON.stringify(name));
  const step = (name) => (Array.isArray(value) ? `${path}[${name}]` : path ? `${path}.${key(name)}` : key(name));
  return entries.flatMap(([name, inner]) => leaves(inner, step(name)));
}

function about({ row, summary }) {
  if (!row) return note("No agent holds this alias.");
  const facts = [`${row.host.name} (${row.host.address})`, labelsText(row.labels), row.lost?.reason];
  if (summary) {
    const { cpus, memory_bytes, gpus } = summary.capabilities;
    const models = [...Map.groupBy(gpus, String)].map(([model, all]) => `${all.length} × ${model}`);
    facts.push(plural(cpus, "CPU"), bytes(memory_bytes), ...models, summary.transports.join(", "));
  }
  return note(stateTag(row.state), " ", facts.filter(Boolean).join(" · "), staleNote(row.overdue_age));
}

export function detail({ detail: agent, now }, view) {
  const matches = matcher(view.search);
  const part = (table, rows, textOf, isWide) => {
    const found = rows.filter((row) => matches(textOf(row)));
    const limit = table.name ? (view.detailRows[table.name] ?? ROWS_AT_FIRST) : Infinity;
    const listing = { rows: found.slice(0, limit), matching: found.length, total: rows.length };
    const attributes = { "data-key": table.title, class: isWide ? "wide" : null };
    return element("div", attributes, titledTable({ level: "h3", ...table }, listing));
  };
  // Each of these rows is a list of texts, the first of which identifies it.
  const plain = (table, headings, rows, isWide) => {
    const columns = Object.entries(headings).map(([heading, kind], i) => [heading, kind, (row) => row[i]]);
    return part({ ...table, key: (row) => row[0], columns }, rows, (row) => row.join(" "), isWide);
  };

  const own = (row) => row.link.agents.indexOf(agent.alias);
  const peer = (row) => row.link.agents[1 - own(row)];
  const columns = [["Peer", "name", (row) => aliasButton(peer(row))], ...trafficColumns(["Out", "In"], own)];
  const linkText = (row) =>
    [peer(row), row.link.state, row.link.transport, row.link.encryption, row.link.reason, ...Object.keys(row.errors)]
      .join(" ");
  const eventText = (row) => [row.kind, row.alias, row.peer, row.reason].join(" ");
  const parts = [
    element("div", { "data-key": "about", class: "wide" }, about(agent)),
    part({ title: "Links", key: peer, columns }, agent.links, linkText, true),
  ];
  if (agent.summary) {
    const ports = agent.summary.nics.flatMap((nic) =>
      (nic.ports.length ? nic.ports : [{}]).map((port) => [
        port.port ? `${nic.name}:${port.port}` : nic.name,
        ...[port.link_type, nic.reason ?? port.state, port.mtu, nic.numa_node, port.gid],
      ]),
    );
    // An agent also counts the regions that it does not list, such as those of weights.
    const empty = agent.summary.load.regions ? "It lists none of its regions." : undefined;
    const nicHeadings = { NIC: null, Link: null, State: "text", MTU: null, NUMA: null, GID: null };
    parts.push(
      plain({ name: "status", title: "Status" }, { Key: "name", Value: "prose" }, leaves(agent.summary.status, "")),
      plain({ name: "regions", title: "Regions", empty }, REGION_HEADINGS, view.regions?.rows ?? []),
      plain({ name: "nics", title: "NICs" }, nicHeadings, ports, true),
    );
  }
  const history = { ...historyTable(now), name: null, extra: styled("muted", "latest") };
  return [...parts, part(history, agent.events, eventText, true)];
}
