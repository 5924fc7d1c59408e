// What the tables among the listed keys hold, have lost, and are allowed.

import { fill, table, userText } from "./dom.js";
import * as format from "./format.js";

// Each is [title, field]. A table, a server and the job's totals all have these fields.
export const ROW_COUNTS = [
  ["Rows", "rows"],
  ["Candidates", "candidates"],
  ["Expired", "expired"],
  ["Evicted", "evictions"],
  ["Deleted", "deleted"],
];

const perSecond = (rate) => format.count(Math.round(rate));

const COLUMNS = [
  ["Name", "", (key) => userText(key.name, "name")],
  ...ROW_COUNTS.map(([title, field]) => [title, "number", (key) => format.count(key[field])]),
  ["Pushed rows/s", "number", (key) => perSecond(key.pushed_rows_per_s)],
  ["Pulled rows/s", "number", (key) => perSecond(key.pulled_rows_per_s)],
  ["min_count", "number", (key) => format.count(key.min_count)],
  ["ttl", "number", (key) => (key.ttl ? format.count(key.ttl) : format.NOTHING)],
  ["max_bytes", "number", (key) => (key.max_bytes ? format.bytes(key.max_bytes) : format.NOTHING)],
  ["missing", "", (key) => key.missing],
];

export function showTables(keys) {
  const section = document.getElementById("tables");
  const tables = keys.filter((key) => key.table);
  section.hidden = !tables.length;
  fill(section.querySelector(".scroller"), table(COLUMNS, tables));
}
