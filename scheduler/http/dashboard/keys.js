// The table of keys, a page at a time.

import { element, fill, table, userText } from "./dom.js";
import * as format from "./format.js";
import { showTables } from "./tables.js";

const PAGE = 12;

function describeShape({ table: isTable, shape }) {
  if (isTable) return `rows of ${shape.at(-1)}`;
  return shape.length ? shape.join(" × ") : "scalar";
}

function describePlacement({ table: isTable, placement }) {
  const { first_partition: first, num_partitions: count, num_chunks: chunks } = placement;
  const where = count === 1 ? `partition ${first}` : format.plural(count, "partition");
  return isTable || chunks === 1 ? where : `${format.plural(chunks, "chunk")} on ${where}`;
}

const COLUMNS = [
  ["Name", "", (key) => userText(key.name, "name")],
  ["Shape", "", describeShape],
  ["Type", "", (key) => key.dtype],
  ["Size", "number", (key) => format.bytes(key.stored_bytes ?? key.bytes)],
  ["Mode", "", (key) => `${key.mode === "stale" ? `staleness ${key.staleness}` : key.mode}, ${key.reduce}`],
  ["Optimizer", "", (key) => key.optimizer ?? format.NOTHING],
  ["Learning rate", "number", (key) => format.number(key.lr)],
  ["Version", "number", (key) => (key.stored ? format.count(key.version) : element("em", "quiet", "storing"))],
  ["Placement", "", describePlacement],
];

export class Keys {
  // `get` fetches a path, and `refresh` asks for an update soon.
  constructor(get, refresh) {
    const section = document.getElementById("keys");
    const control = (name) => section.querySelector(`[name=${name}]`);
    Object.assign(this, { get, starts: [0], following: null });
    this.note = section.querySelector(".quiet");
    this.rows = section.querySelector(".scroller");
    [this.match, this.previous, this.next] = ["match", "previous", "next"].map(control);
    const turn = (starts) => {
      this.starts = starts;
      this.previous.disabled = this.next.disabled = true;
      refresh();
    };
    this.match.oninput = () => turn([0]);
    this.previous.onclick = () => turn(this.starts.slice(0, -1));
    this.next.onclick = () => turn([...this.starts, this.following]);
  }

  // One answer searches only so many keys, so filling a page may take several.
  async update() {
    const { starts } = this;
    const match = this.match.value;
    const keys = [];
    let page = { next: starts.at(-1) };
    while (page.next !== null && keys.length < PAGE && starts === this.starts) {
      const query = new URLSearchParams({ offset: page.next, limit: PAGE - keys.length, match });
      page = await this.get(`keys?${query}`);
      keys.push(...page.keys);
    }
    if (starts !== this.starts) return;
    this.following = page.next;
    this.previous.disabled = starts.length === 1;
    this.next.disabled = page.next === null;
    this.previous.hidden = this.next.hidden = this.previous.disabled && this.next.disabled;
    const first = (starts.length - 1) * PAGE;
    const part = keys.length && !this.next.hidden ? `${first + 1}–${first + keys.length} of ` : "";
    this.note.textContent = match ? "" : part + format.count(page.num_keys);
    const empty = match ? "No further key has that in its name." : "No key has been initialised.";
    fill(this.rows, table(COLUMNS, keys, { empty }));
    showTables(keys);
  }
}
