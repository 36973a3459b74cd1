// Draws the mesh. Agents sit on a circle in a fixed order, and each link is a curve between two.

import { shape } from "./dom.js";
import { shortNames } from "./names.js";

const RADIUS = 350;
const LABEL_SPACING = 28;
const LABEL_WIDTH = 220;
const LONGEST_LABEL = 20; // A longer one is squeezed.
const TRANSPORTS = ["local", "rdma", "tcp"];

function point(angle, radius) {
  return [radius * Math.cos(angle), radius * Math.sin(angle)];
}

function chord(from, to) {
  // A curve between neighbours stays near the rim, so that a ring topology looks like a ring.
  const apart = Math.acos(Math.cos(from - to));
  const [[x1, y1], [x2, y2]] = [point(from, RADIUS), point(to, RADIUS)];
  const pull = 0.5 * Math.max(0.97 - apart / 2.2, 0.3);
  return `M${x1} ${y1}Q${(x1 + x2) * pull} ${(y1 + y2) * pull} ${x2} ${y2}`;
}

function drawLinks(links, angles) {
  const counts = { up: 0, down: 0, unwanted: 0 };
  for (const link of links) counts[link.state]++;
  // Links that are not up are drawn last, so that they lie on top.
  return links
    .toSorted((a, b) => (a.state !== "up") - (b.state !== "up"))
    .map(({ agents, state, transport, reason }) => {
      const density = Math.sqrt(counts[state]);
      const kind = state !== "up" ? state : TRANSPORTS.includes(transport) ? transport : "";
      return shape(
        "path",
        {
          d: chord(angles.get(agents[0]), angles.get(agents[1])),
          class: kind,
          "stroke-width": Math.max(3 - density / 8, 1),
          "stroke-opacity": Math.min(1, 7 / density),
        },
        shape("title", {}, `${agents.join(" – ")}: ${reason ?? transport}`),
      );
    });
}

// Picks as many labels as fit, in the order of their ranks.
function pickLabels(aliases, rank, isEligible) {
  const gap = Math.ceil((LABEL_SPACING * aliases.length) / (2 * Math.PI * RADIUS));
  const taken = new Set();
  const picked = new Set();
  const byRank = [...aliases.entries()].sort((a, b) => rank(b[1]) - rank(a[1]));
  for (const [index, alias] of byRank) {
    if (taken.has(index) || !isEligible(alias)) continue;
    picked.add(alias);
    for (let step = 1 - gap; step < gap; step++) {
      taken.add((index + step + aliases.length) % aliases.length);
    }
  }
  return picked;
}

function drawLabel(alias, text, angle, kind) {
  const isLeft = Math.cos(angle) < -1e-9;
  const [x, y] = point(angle, RADIUS + 18);
  const turn = (angle * 180) / Math.PI + (isLeft ? 180 : 0);
  const attributes = {
    transform: `translate(${x} ${y}) rotate(${turn})`,
    class: kind,
    "text-anchor": isLeft ? "end" : "start",
    "data-key": alias,
    "data-alias": alias,
  };
  const squeezed = text.length > LONGEST_LABEL ? { textLength: LABEL_WIDTH, lengthAdjust: "spacingAndGlyphs" } : {};
  return shape("text", { ...attributes, ...squeezed }, text);
}

/** Each of `agents` has an alias, a state and whether it passes the filter. `chosen` may be null. */
export function drawGraph(agents, links, chosen) {
  const states = new Map(agents.map(([alias, state]) => [alias, state]));
  const hidden = new Set(agents.filter(([, , matches]) => !matches).map(([alias]) => alias));
  const aliases = [...new Set([...states.keys(), ...links.flatMap((link) => link.agents)])];
  const angles = new Map(
    aliases.map((alias, index) => [alias, 2 * Math.PI * (index / aliases.length - 0.25)]),
  );
  const isAbsent = (alias) => [undefined, "lost", "missing"].includes(states.get(alias));
  const broken = new Map();
  const isUnexplained = (link) => link.state === "down" && !link.agents.some(isAbsent);
  for (const alias of links.filter(isUnexplained).flatMap((link) => link.agents)) {
    broken.set(alias, (broken.get(alias) ?? 0) + 1);
  }
  // One faulty agent breaks a link of every other agent, and only that one should stand out.
  const worst = Math.max(0, ...broken.values());
  const isLikelyCause = (alias) => isAbsent(alias) || (broken.get(alias) ?? 0) > worst / 10;
  // The selected agent gets a label first, then the absent ones, then those with most broken links.
  const rank = (alias) => (alias === chosen ? worst + 2 : isAbsent(alias) ? worst + 1 : (broken.get(alias) ?? 0));
  const labelled = pickLabels(aliases, rank, (alias) => !hidden.has(alias) || alias === chosen);
  const names = shortNames(aliases);
  const size = Math.min(10, Math.max(2, (2.6 * RADIUS) / aliases.length));

  const nodes = aliases.map((alias) => {
    const healthy = states.get(alias) === "running" ? "" : "leaving";
    const kind = isAbsent(alias) ? "absent" : isLikelyCause(alias) ? "broken" : healthy;
    const [cx, cy] = point(angles.get(alias), RADIUS);
    const r = kind || alias === chosen ? Math.max(size, 6) : size;
    const classes = hidden.has(alias) ? `${kind} dim` : kind;
    const attributes = { cx, cy, r, class: classes, "data-key": alias, "data-alias": alias };
    return shape("circle", attributes, shape("title", {}, alias));
  });
  const labels = [...labelled].map((alias) => {
    const kind = alias === chosen ? "chosen" : isLikelyCause(alias) ? "broken" : "";
    return drawLabel(alias, names.get(alias), angles.get(alias), kind);
  });
  return [drawLinks(links, angles), nodes, labels].map((layer) => shape("g", {}, layer));
}
