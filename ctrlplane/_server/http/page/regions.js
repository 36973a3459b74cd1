// Lists regions, and searches those of a whole scope.

import { call } from "./api.js";
import { bytes, clock, count, plural } from "./format.js";
import { aliasButton, note, titledTable } from "./table.js";

const ROWS_AT_FIRST = 100;
const MOST_FOUND = 10_000;

export const REGION_HEADINGS = { Region: "name", Dtype: "text", Shape: null, Size: "number", Memory: null, Access: null };

/** Returns one list of texts for each region, in the order of REGION_HEADINGS, or null if the agent has gone. */
export async function regionsOf(scope, alias, signal) {
  const { resource } = await call(`v1/resource?${new URLSearchParams({ scope, alias })}`, null, signal);
  return resource && Object.values(resource.regions).map((region) => [
    ...[region.name, region.dtype ?? "bytes", region.shape?.join(" × ")],
    ...[bytes(region.nbytes), region.memory ?? "host", region.access],
  ]);
}

/** Returns a test of whether a text has every term of `query`. */
export function matcher(query) {
  const terms = query.toLowerCase().split(/\s+/);
  return (text) => terms.every((term) => text.toLowerCase().includes(term));
}

/** The server does not cache regions, so a search reads them once, and one agent at a time. */
export class RegionSearch {
  #request = new AbortController();
  #startedAt = Date.now() / 1000;
  #agents;
  #searched = 0;
  #matching = 0;
  #found = []; // Each row is an alias followed by a region's texts.
  #failure = "";
  limit = ROWS_AT_FIRST;

  constructor({ nodes }) {
    this.#agents = nodes.filter(([, state]) => !["lost", "missing"].includes(state)).map(([alias]) => alias);
  }

  async run(scope, query) {
    const matches = matcher(query);
    try {
      for (const alias of this.#agents) {
        for (const region of (await regionsOf(scope, alias, this.#request.signal)) ?? []) {
          const row = [alias, ...region];
          if (matches(row.join(" ")) && ++this.#matching <= MOST_FOUND) this.#found.push(row);
        }
        this.#searched++;
      }
    } catch (error) {
      this.#failure = ` The search stopped there: ${error.message}`;
    }
  }

  stop() {
    this.#request.abort();
  }

  table() {
    const columns = [
      ["Agent", "name", (row) => aliasButton(row[0])],
      ...Object.entries(REGION_HEADINGS).map(([heading, kind], i) => [heading, kind, (row) => row[i + 1]]),
    ];
    const table = { name: "regions", title: "Found", level: "h3", key: (row) => row.slice(0, 2), columns };
    const total = this.#found.length;
    return [
      note(
        `The search of ${clock(this.#startedAt)} has covered ${count(this.#searched)} of ${plural(this.#agents.length, "agent")}.`,
        this.#matching > total && ` Only the first ${count(total)} of ${count(this.#matching)} regions are kept, so add a term.`,
        this.#failure,
      ),
      titledTable(table, { rows: this.#found.slice(0, this.limit), matching: total, total }),
    ];
  }
}
