// Where each partition and its backup are. Of many, only those whose backup is not whole.

import { element, fill, table } from "./dom.js";
import * as format from "./format.js";
import { FEW } from "./nodes.js";

const server = (rank) => (rank === null ? format.NOTHING : `server ${rank}`);

function describeBackup({ backup, whole }) {
  if (backup === null) return element("span", "pill bad", "no backup");
  return whole ? element("span", "pill good", "whole") : element("span", "pill warn", "being filled");
}

const COLUMNS = [
  ["Partition", "", ({ partition }) => partition],
  ["Primary", "", ({ primary }) => server(primary)],
  ["Backup", "", ({ backup }) => server(backup)],
  ["State", "", describeBackup],
];

export function showReplicas(status) {
  const section = document.getElementById("replicas");
  section.hidden = status.replicas < 2;
  if (section.hidden) return;
  section.querySelector(".heading .quiet").textContent = status.num_unbacked
    ? `${format.plural(status.num_unbacked, "partition")} without a whole backup`
    : "every partition has a whole backup";
  const listed = status.partitions.filter(({ whole }) => !whole || status.num_partitions <= FEW);
  fill(section.querySelector(".scroller"), ...(listed.length ? [table(COLUMNS, listed)] : []));
}
