// Draws the mesh. Agents sit on a circle in a fixed order, and each link is a curve between two.

const RADIUS = 350;
const LABEL_SPACING = 22;
const LONGEST_LABEL = 13;
const TRANSPORTS = ["local", "rdma", "tcp"];

function shape(name, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.append(...children);
  return element;
}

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

function drawLinks(links, angles, { chosen, matches }) {
  const inFocus = ({ agents }) => (chosen ? agents.includes(chosen) : agents.some(matches));
  const shown = links.filter(inFocus);
  const counts = { up: 0, down: 0, unwanted: 0 };
  for (const link of shown) counts[link.state]++;
  // Links that are not up are drawn last, so that they lie on top.
  return shown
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

// Picks as many labels as fit. The selected agent goes first, then those with most broken links.
function pickLabels(aliases, broken, { chosen, matches }) {
  const gap = Math.ceil((LABEL_SPACING * aliases.length) / (2 * Math.PI * RADIUS));
  const rank = (alias) => (alias === chosen ? Infinity : (broken.get(alias) ?? 0));
  const taken = new Set();
  const picked = new Set();
  const byRank = [...aliases.entries()].sort((a, b) => rank(b[1]) - rank(a[1]));
  for (const [index, alias] of byRank) {
    if (taken.has(index) || !(matches(alias) || alias === chosen)) continue;
    picked.add(alias);
    for (let step = 1 - gap; step < gap; step++) {
      taken.add((index + step + aliases.length) % aliases.length);
    }
  }
  return picked;
}

function drawLabel(alias, angle, kind) {
  const characters = [...alias];
  const text =
    characters.length > LONGEST_LABEL
      ? [...characters.slice(0, 5), "…", ...characters.slice(6 - LONGEST_LABEL)].join("")
      : alias;
  const isLeft = Math.cos(angle) < -1e-9;
  const [x, y] = point(angle, RADIUS + 18);
  const turn = (angle * 180) / Math.PI + (isLeft ? 180 : 0);
  const transform = `translate(${x} ${y}) rotate(${turn})`;
  return shape("text", { transform, class: kind, "text-anchor": isLeft ? "end" : "start" }, text);
}

/** `focus` has `chosen`, an alias or null; `matches(alias)`; and `choose(alias)`. */
export function drawGraph(svg, agents, links, focus) {
  const states = new Map(agents.map((agent) => [agent.alias, agent.state]));
  const aliases = [...new Set([...states.keys(), ...links.flatMap((link) => link.agents)])];
  const angles = new Map(
    aliases.map((alias, index) => [alias, 2 * Math.PI * (index / aliases.length - 0.25)]),
  );
  const broken = new Map();
  for (const alias of links.flatMap((link) => (link.state === "down" ? link.agents : []))) {
    broken.set(alias, (broken.get(alias) ?? 0) + 1);
  }
  // One dead agent breaks a link of every other agent, and only the dead one should stand out.
  const worst = Math.max(0, ...broken.values());
  const isLikelyCause = (alias) => (broken.get(alias) ?? 0) > worst / 10;
  const labelled = pickLabels(aliases, broken, focus);
  const size = Math.min(10, Math.max(2, (2.6 * RADIUS) / aliases.length));

  const nodes = aliases.map((alias) => {
    const state = states.get(alias);
    const kind = !state ? "absent" : isLikelyCause(alias) ? "broken" : state === "running" ? "" : "leaving";
    const [cx, cy] = point(angles.get(alias), RADIUS);
    const r = kind || alias === focus.chosen ? Math.max(size, 6) : size;
    const classes = focus.matches(alias) ? kind : `${kind} dim`;
    const node = shape("circle", { cx, cy, r, class: classes }, shape("title", {}, alias));
    node.addEventListener("click", () => focus.choose(alias));
    return node;
  });
  const labels = [...labelled].map((alias) => {
    const kind = alias === focus.chosen ? "chosen" : isLikelyCause(alias) ? "broken" : "";
    return drawLabel(alias, angles.get(alias), kind);
  });
  svg.replaceChildren(...drawLinks(links, angles, focus), ...nodes, ...labels);
}
