// The workers or the servers: a table, and where there are many, a bar for each above the rows
// that most deserve a look.

import { bar, element, fill, swatch, table, userText } from "./dom.js";
import * as format from "./format.js";
import { toneOf } from "./overview.js";
import { ROW_COUNTS } from "./tables.js";

// As many as /status gives at once.
export const PAGE = 256;
export const FEW = 12;
const LISTED = 6;
const TONES = {
  computing: "good",
  serving: "good",
  waiting: "warn",
  transferring: "calm",
  joined: "calm",
  missing: "bad",
  silent: "bad",
  failed: "bad",
};

const ifJoined = (of) => (node) => (node.state === "missing" ? format.NOTHING : of(node));
const counter = (title, name) => [title, "number", ifJoined((node) => format.count(node[name]))];
const meter = (parts, share) =>
  element("div", "meter", bar(parts), element("span", "", format.percent(share)));
const describeSplit = ({ split }) =>
  Object.entries(split)
    .map(([part, share]) => `${format.percent(share)} ${part}`)
    .join(", ");
const splitMeter = (node) =>
  Object.assign(meter(node.split, node.split.computing), { title: describeSplit(node) });

const WHO = [
  ["Rank", "", (node) => node.rank],
  ["Host", "", ifJoined((node) => userText(node.host))],
  ["State", "", (node) => element("span", `pill ${TONES[node.state] ?? "quiet"}`, node.state)],
];
const USAGE = [
  ["Sends", "number", ifJoined((node) => format.speed(node.sent_bytes_per_s))],
  ["Receives", "number", ifJoined((node) => format.speed(node.received_bytes_per_s))],
  ["Memory", "number", ifJoined((node) => format.bytes(node.memory_bytes))],
  ["Last heard", "number", ifJoined((node) => `${node.heartbeat_age_s.toFixed(1)} s ago`)],
];
const ROLES = {
  worker: {
    title: "Workers",
    legend: { computing: "computing", waiting: "waiting for others", transfer: "transfer" },
    parts: (node) => node.split,
    describe: describeSplit,
    // The worker that waits least is the one that the others wait for.
    concern: (node) => -node.split.waiting,
    order: "those that wait least",
    columns: (status) => [
      ["Time split, and share computing", "wide", splitMeter],
      ...Object.keys(status.reported)
        .slice(0, 2)
        .map((name) => [
          userText(name),
          "number",
          ({ reported }) => format.number(Object.hasOwn(reported, name) ? reported[name] : null),
        ]),
    ],
  },
  server: {
    title: "Servers",
    legend: { second: "busy" },
    parts: (node) => ({ second: node.busy }),
    describe: (node) => `${format.percent(node.busy)} busy`,
    concern: (node) => node.busy,
    order: "the busiest",
    columns: ({ totals }) => [
      ["Busy", "wide", (node) => meter({ second: node.busy }, node.busy)],
      ["Stored", "number", ifJoined((node) => format.bytes(node.stored_bytes))],
      counter("Updates", "updates"),
      ...ROW_COUNTS.filter(([, name]) => totals[name]).map(([title, name]) => counter(title, name)),
    ],
  },
};

export class Nodes {
  // `turnTo` is called with the offset of the page of nodes that the user wants.
  constructor(role, turnTo) {
    Object.assign(this, ROLES[role], { role, all: false, picked: null });
    const button = (text, onclick) => Object.assign(element("button", "", text), { onclick });
    this.note = element("span", "quiet");
    this.fleet = element("div");
    this.rows = element("div", "scroller");
    this.previous = button("Lower ranks", () => turnTo(this.offset - PAGE));
    this.next = button("Higher ranks", () => turnTo(this.offset + PAGE));
    this.toggle = button("", () => {
      this.all = !this.all;
      this.draw();
    });
    this.more = element("div", "controls more", this.previous, this.toggle, this.next);
    const keys = Object.entries(this.legend).map(([hue, label]) => swatch(hue, label));
    const title = element("h2", "", this.title);
    const heading = element("div", "heading", title, this.note, element("div", "legend", ...keys));
    this.section = document.getElementById(`${role}s`);
    this.section.append(heading, this.fleet, this.rows, this.more);
  }

  show(status, offset) {
    Object.assign(this, { status, offset, nodes: status[`${this.role}s`] });
    this.draw();
  }

  isCulprit(node) {
    const { culprit } = this.status;
    return culprit?.role === this.role && culprit.rank === node.rank;
  }

  draw() {
    const { status, nodes } = this;
    const total = status[`num_${this.role}s`];
    const many = total > FEW;
    this.section.hidden = !nodes.length;
    this.more.hidden = !many;
    this.previous.hidden = this.offset === 0;
    this.next.hidden = this.offset + PAGE >= total;
    this.toggle.textContent = this.all ? `List only ${this.order}` : `List all ${nodes.length}`;

    const states = new Map();
    for (const { state } of nodes) states.set(state, (states.get(state) ?? 0) + 1);
    this.note.textContent = many ? [...states].map(([state, n]) => `${n} ${state}`).join(" · ") : "";
    this.fleet.replaceChildren(...(many && nodes.length ? this.drawFleet() : []));
    const rowClass = (node) => {
      if (this.isCulprit(node)) return `culprit ${toneOf(status)}`;
      return node.rank === this.picked ? "culprit calm" : "";
    };
    const listed = many && !this.all ? this.notable() : nodes;
    fill(this.rows, table([...WHO, ...this.columns(status), ...USAGE], listed, { rowClass }));
  }

  notable() {
    const weight = (node) =>
      8 * this.isCulprit(node) +
      4 * (node.rank === this.picked) +
      2 * (TONES[node.state] === "bad") -
      2 * (node.state === "closed") +
      this.concern(node);
    return [...this.nodes].sort((a, b) => weight(b) - weight(a)).slice(0, LISTED);
  }

  drawFleet() {
    const bars = this.nodes.map((node) => {
      const marked = this.isCulprit(node) || node.rank === this.picked;
      const classes = `${TONES[node.state] === "bad" ? "bad" : ""} ${marked ? "marked" : ""}`;
      const facts = node.state === "missing" ? "is missing" : `on ${node.host}: ${this.describe(node)}`;
      return Object.assign(element("div", classes, bar(this.parts(node))), {
        title: `${this.role} ${node.rank} ${facts}`,
        onpointerdown: () => {
          this.picked = this.picked === node.rank ? null : node.rank;
          this.draw();
        },
      });
    });
    const ends = [this.nodes[0], this.nodes.at(-1)].map(({ rank }) => element("span", "", `rank ${rank}`));
    const scale = element("div", "ends quiet", ...ends);
    scale.style.maxWidth = `${49 * bars.length}px`;
    return [element("div", "fleet", ...bars), scale];
  }
}
