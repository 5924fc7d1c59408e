// Each server's partitions, and where their backups are. With many servers, only the partitions
// whose backup is not whole.

import { element, fill, table } from "./dom.js";
import * as format from "./format.js";
import { FEW } from "./nodes.js";

const TONES = { whole: "good", "being filled": "warn", "no backup": "bad" };

function stateOf({ backup, whole }) {
  if (backup === null) return "no backup";
  return whole ? "whole" : "being filled";
}

const listRuns = (numbers) => format.runs([...numbers].sort((a, b) => a - b), 0).join(", ");

function describeBackups({ backups }) {
  if (!backups.size) return format.NOTHING;
  return `${backups.size === 1 ? "server" : "servers"} ${listRuns(backups)}`;
}

const COLUMNS = [
  ["Primary", "", ({ primary }) => `server ${primary}`],
  ["Partitions", "", ({ partitions }) => listRuns(partitions)],
  ["Backups", "", describeBackups],
  ["State", "", ({ state }) => element("span", `pill ${TONES[state]}`, state)],
];

// A row for each primary and state.
function group(partitions) {
  const rows = new Map();
  for (const each of partitions) {
    const { primary, backup } = each;
    const state = stateOf(each);
    const name = `${primary} ${state}`;
    if (!rows.has(name)) rows.set(name, { primary, state, partitions: [], backups: new Set() });
    rows.get(name).partitions.push(each.partition);
    if (backup !== null) rows.get(name).backups.add(backup);
  }
  return [...rows.values()].sort((a, b) => a.primary - b.primary);
}

export function showReplicas(status) {
  const section = document.getElementById("replicas");
  section.hidden = status.replicas < 2;
  if (section.hidden) return;
  const listed = status.partitions.filter(({ whole }) => !whole || status.num_servers <= FEW);
  // The status has only a page of the partitions.
  const unlisted = status.num_unbacked - listed.filter(({ whole }) => !whole).length;
  section.querySelector(".heading .quiet").textContent = status.num_unbacked
    ? `${format.plural(status.num_unbacked, "partition")} without a whole backup` +
      (unlisted ? `, ${format.count(unlisted)} of them not listed` : "")
    : "every partition has a whole backup";
  const rows = group(listed);
  fill(section.querySelector(".scroller"), ...(rows.length ? [table(COLUMNS, rows)] : []));
}
