// The summary and the tables of the whole scope.

import { element } from "./dom.js";
import { age, bytes, count, frequency, labelsText, latency, plural, rate } from "./format.js";
import { aliasButton, folded, small, styled, tag, titledTable, transportTag, when } from "./table.js";

const COLOURS = {
  joined: "good",
  succeeded: "good",
  running: "good",
  draining: "warn",
  missing: "warn",
  replaced: "warn",
  lost: "bad",
  failed: "bad",
  "link-failed": "bad",
};

export const stateTag = (state) => tag(state, COLOURS[state]);
export const staleNote = (seconds) => seconds && small(styled("warn", `report ${age(seconds)} old`));
const dash = () => styled("muted", "–");
const joined = (parts, separator) => parts.filter(Boolean).map((part, i) => [i > 0 && separator, part]);
const orDash = (number, format) => (number ? format(number) : dash());
const agentColumn = (heading, aliasOf) => [heading, "name", (row) => aliasOf(row) && aliasButton(aliasOf(row))];

export function summary({ counts, topology, job_counts: jobs }) {
  const absent = counts.lost + counts.missing;
  // A topology wants no link to an absent agent, so all the links may be up although some have ended.
  const caveat = absent && topology.up === topology.wanted ? " among the rest" : "";
  const links = `${count(topology.up)} of ${count(topology.wanted)} links up${caveat}`;
  const isWell = !absent && !counts.overdue && topology.up > 0;
  const parts = [
    plural(counts.live, "agent"),
    counts.lost && styled("bad", `${count(counts.lost)} lost`),
    counts.missing && styled("warn", `${count(counts.missing)} missing`),
    counts.overdue && styled("warn", `${count(counts.overdue)} not reporting`),
    styled(topology.up < topology.wanted ? "bad" : isWell ? "good" : "", links),
    jobs.pending && `${plural(jobs.pending, "command")} pending`,
    jobs.running && `${plural(jobs.running, "command")} running`,
    jobs.failed && styled("warn", `${plural(jobs.failed, "command")} failed`),
  ];
  return joined(parts, " · ");
}

export function lost({ lost: listing, now }) {
  const columns = [
    ["Lost", null, (row) => when(row.lost.time, now)],
    ["Agent", "name", (row) => [aliasButton(row.alias), small(row.host.name)]],
    ["Why", "prose", (row) => row.lost.reason],
  ];
  const table = { name: "lost", title: "Lost agents", key: (row) => row.alias, columns };
  return listing.total ? titledTable(table, listing) : [];
}

export function downLinks({ down }) {
  const columns = [
    agentColumn("Agent", (link) => link.agents[0]),
    agentColumn("Peer", (link) => link.agents[1]),
    ["Why", "prose", (link) => link.reason],
  ];
  return titledTable({ name: "down", title: "Links that are down", key: (link) => link.agents, columns }, down);
}

export function historyTable(now) {
  const other = (row) => (row.peer ? ["to ", aliasButton(row.peer), ` over ${row.transport}`] : row.host);
  const columns = [
    ["Time", null, (row) => when(row.time, now)],
    ["Event", null, (row) => stateTag(row.kind)],
    ["Agent", "name", (row) => [aliasButton(row.alias), small(other(row))]],
    ["Reason", "prose", (row) => row.reason],
  ];
  return { name: "events", title: "History", key: (row) => [row.time, row.kind, row.alias, row.peer], columns };
}

export const events = (data) => titledTable(historyTable(data.now), data.events);

export function agents({ agents: listing, now }) {
  const live = (cell) => (row) => row.flow && cell(row.flow, row);
  const state = (row) => [
    stateTag(row.state),
    row.lost && small(`${age(now - row.lost.time)} ago`),
    staleNote(row.overdue_age),
    !row.flow && !row.lost && small(row.state === "missing" ? "may come back" : "no report yet"),
  ];
  const hardware = ({ nics, gpus }) => {
    const names = Object.keys(nics);
    const down = names.filter((name) => !nics[name]);
    return [
      names.length > 2 ? plural(names.length, "NIC") : names.join(", "),
      down.length > 0 && small(styled("bad", down.length > 2 ? `${down.length} down` : `${down.join(", ")} down`)),
      gpus > 0 && small(plural(gpus, "GPU")),
    ];
  };
  const columns = [
    ["Alias", "name", (row) => [aliasButton(row.alias), small(labelsText(row.labels))]],
    ["State", null, state],
    ["Host", "text", ({ host }) => [styled("whole", host.name), small(host.address)]],
    ["Devices", null, hardware],
    ["In", "number", live((it) => orDash(it.rate_in, rate))],
    ["Out", "number", live((it) => orDash(it.rate_out, rate))],
    ["Fetched", "number", live((it) => [bytes(it.fetched), it.received > 0 && small(`received ${bytes(it.received)}`)])],
    ["Served", "number", live((it) => [bytes(it.served), it.written > 0 && small(`wrote ${bytes(it.written)}`)])],
    ["Errors", "number", live((it) => orDash(it.errors, (number) => styled("bad", count(number))))],
    ["Regions", "number", live((_, { load }) => [count(load.regions), small(bytes(load.registered_bytes))])],
    ["Cores", "number", live((_, { load }) => load.cpu_cores.toFixed(2))],
    ["Status", "prose", (row) => row.status],
  ];
  return titledTable({ name: "agents", title: "Agents", key: (row) => row.alias, columns }, listing);
}

function encryptionNote({ encryption, transport }) {
  if (encryption === "all") return styled("good", "all");
  if (encryption === "control") return ["control", small("not the data")];
  if (encryption === "none") return transport === "local" ? ["none", small("one host")] : styled("warn", "none");
  return dash();
}

/** `from(row)` is the index of the agent whose outgoing bytes come first. */
export function trafficColumns(headings, from) {
  const flow = (heading, side) => [
    heading,
    "number",
    (row) => [orDash(row.rates[side(row)], rate), row.moved[side(row)] > 0 && small(bytes(row.moved[side(row)]))],
  ];
  const tail = (row) => small(row.p99_seconds ? `99 % ≤ ${latency(row.p99_seconds)}` : "1 % over 16 s");
  const errorsOf = (row) => Object.entries(row.errors).map(([kind, number]) => `${count(number)}\u00a0${kind}`);
  return [
    ["Transport", null, ({ link, overdue_age }) => [
      link.state === "down" ? tag("down", "bad") : transportTag(link.transport),
      link.state === "unwanted" && small("closing"),
      staleNote(overdue_age),
    ]],
    ["Encrypted", null, ({ link }) => encryptionNote(link)],
    flow(headings[0], from),
    flow(headings[1], (row) => 1 - from(row)),
    ["Transfers", "number", (row) => orDash(row.transfer_rate, frequency)],
    ["Latency", "number", (row) => (row.mean_seconds === null ? dash() : [latency(row.mean_seconds), tail(row)])],
    ["Errors", "text", (row) => styled("bad", joined([row.link.reason, ...errorsOf(row)], ", "))],
  ];
}

export function links({ links: listing }, view) {
  const choice = (name, text) =>
    element("button", { "data-action": "rank", "data-name": name, "aria-pressed": view.linksBy === name }, text);
  const extra = styled("choices", choice("latency", "Slowest first"), choice("rate", "Busiest first"));
  const columns = [
    agentColumn("Agent", (row) => row.link.agents[0]),
    agentColumn("Peer", (row) => row.link.agents[1]),
    ...trafficColumns(["To peer", "From peer"], () => 0),
  ];
  return titledTable({ name: "links", title: "Links that are up", extra, key: (row) => row.link.agents, columns }, listing);
}

export function errors({ errors: listing }) {
  const columns = [
    agentColumn("Agent", (row) => row.alias),
    agentColumn("Peer", (row) => row.peer),
    ["Kind", null, (row) => styled("bad", row.kind)],
    ["Count", "number", (row) => count(row.count)],
  ];
  const key = (row) => [row.alias, row.peer, row.kind];
  return titledTable({ name: "errors", title: "Failed transfers", key, columns }, listing);
}

export function weights({ weights: listing }) {
  const holders = ({ aliases, count: total }) =>
    joined([...aliases.map(aliasButton), total > aliases.length && styled("muted", `${count(total)} in all`)], ", ");
  const columns = [
    ["Name", "text", (row) => row.name],
    ["Version", "number", (row) => String(row.number)],
    ["State", null, (row) => (row.problem ? tag(row.problem, "warn") : tag("available", "good"))],
    ["Published by", "name", (row) => holders(row.publishers)],
    ["Copies at", "name", (row) => holders(row.complete)],
    ["Being fetched by", "name", (row) => holders(row.fetching)],
  ];
  return titledTable({ name: "weights", title: "Weights", key: (row) => [row.name, row.number], columns }, listing);
}

export function jobs({ jobs: listing, now }) {
  const columns = [
    ["Id", "name", (row) => row.id],
    ["Command", "text", (row) => row.command],
    ["State", null, (row) => [stateTag(row.state), row.attempts > 1 && small(`attempt ${row.attempts}`)]],
    agentColumn("Agent", (row) => row.agent),
    ["Finished", null, (row) => row.finished_at && when(row.finished_at, now)],
    ["Error", "prose", (row) => row.error && folded(row.error)],
  ];
  return titledTable({ name: "jobs", title: "Commands", key: (row) => row.id, columns }, listing);
}

export function rules({ topology: { rules: rows } }) {
  const columns = [
    ["Kind", null, ({ rule }) => rule.kind],
    ["Select", "text", ({ rule, selected }) => `${labelsText(rule.select ?? {}) || "everyone"} (${selected})`],
    ["To", "text", ({ rule, selected_to }) => rule.to && `${labelsText(rule.to)} (${selected_to})`],
    ["Transport", null, ({ rule }) => rule.transport ?? "any"],
    ["Note", "text", ({ problem }) => styled("warn", problem)],
  ];
  const empty = "None is declared; see `ctrlplane topology apply`.";
  const listing = { rows, matching: rows.length, total: rows.length };
  return titledTable({ title: "Topology", empty, key: (row) => row.rule, columns }, listing);
}
