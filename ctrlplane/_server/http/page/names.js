// Shortens aliases for the graph, and keeps the part that tells each from the others.

const LONGEST = 18;
const HEAD = 7;

function commonLength(lists) {
  let length = 0;
  while (lists.every((list) => length < list.length && list[length] === lists[0][length])) length++;
  return length;
}

function ends(text) {
  const all = [...text];
  return all.length <= LONGEST ? text : [...all.slice(0, HEAD), "…", ...all.slice(HEAD + 1 - LONGEST)].join("");
}

// These aliases have the same ends, so show the words in which they differ, and the word before.
function middles(aliases) {
  const split = aliases.map((alias) => alias.split(/(?<=[-_./:])/));
  const start = Math.max(commonLength(split) - 1, 0);
  const tail = commonLength(split.map((words) => words.toReversed()));
  return split.map((words) => {
    const middle = words.slice(start, Math.max(words.length - tail, start + 1)).join("");
    return `${start ? "…" : ""}${ends(tail ? middle.slice(0, -1) : middle)}${tail ? "…" : ""}`;
  });
}

/** Returns a map from each alias to a label that no other alias has. */
export function shortNames(aliases) {
  const labels = new Map(aliases.map((alias) => [alias, ends(alias)]));
  const clashes = () =>
    [...Map.groupBy(aliases, (alias) => labels.get(alias)).values()].filter((it) => it.length > 1);
  for (const group of clashes()) middles(group).forEach((label, i) => labels.set(group[i], label));
  for (const alias of clashes().flat()) labels.set(alias, alias);
  return labels;
}
