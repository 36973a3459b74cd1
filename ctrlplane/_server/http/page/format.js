// Writes numbers, sizes and times for people.

const short = (number) => Number(number.toPrecision(3));

export const count = (number) => number.toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export function bytes(number) {
  const power = Math.min(Math.floor(Math.log2(Math.max(number, 1)) / 10), 5);
  const unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power];
  return `${Number((number / 1024 ** power).toFixed(1))}\u00a0${unit}`;
}

export const rate = (number) => `${bytes(number)}/s`;
export const frequency = (number) => `${count(short(number))}/s`;

export function latency(seconds) {
  const [factor, unit] = seconds < 1e-3 ? [1e6, "µs"] : seconds < 1 ? [1e3, "ms"] : [1, "s"];
  return `${short(seconds * factor)}\u00a0${unit}`;
}

export function age(seconds) {
  const units = [[86400, "d"], [3600, "h"], [60, "min"]];
  const [size, unit] = units.find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.max(Math.floor(seconds / size), 0)}\u00a0${unit}`;
}

/** Gives the local time of day, after the date if that is not today. */
export function clock(unixTime) {
  const date = new Date(unixTime * 1000);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? date.toLocaleTimeString("sv") : date.toLocaleString("sv");
}

export const labelsText = (labels) =>
  Object.entries(labels)
    .map(([name, value]) => `${name}=${value}`)
    .join(" ");
