// A plot over the job's time, as lines or as stacked shares. The legend gives the latest values,
// or those under the pointer.

import { element, shape, swatch, userText } from "./dom.js";
import { NOTHING, clock } from "./format.js";

const HEIGHT = 150;
const MARGIN = { top: 8, right: 6, bottom: 20 };
const LABEL_CHARACTER_WIDTH = 6.4;
const TIME_STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 43200];

// Round values that enclose the range; with `unit` 1024, round in KiB, MiB and so on.
function ticks(low, high, unit) {
  if (high - low <= 1e-9 * Math.abs(high)) {
    const room = Math.abs(high) / 10 || 1;
    [low, high] = [low && low - room, high + room];
  }
  const rough = (high - low) / 4;
  const scale = unit ? unit ** Math.max(0, Math.floor(Math.log(rough) / Math.log(unit))) : 1;
  const power = scale * 10 ** Math.floor(Math.log10(rough / scale));
  const step = Math.max(power * [1, 2, 5, 10, 20].find((f) => f * power >= rough), unit ? 1 : 0);
  const first = Math.floor(low / step);
  const length = Math.ceil(high / step) - first + 1;
  return length < 10 ? Array.from({ length }, (_, i) => (first + i) * step) : [low, high];
}

// The indices of each stretch that has no gap.
function stretches(values) {
  const found = [[]];
  values.forEach((value, i) => (value === null ? found.push([]) : found.at(-1).push(i)));
  return found.filter((stretch) => stretch.length);
}

export class Chart {
  constructor(title, { format, stacked = false, fromZero = false, unit = 0 }) {
    Object.assign(this, { format, stacked, fromZero, unit, times: [], series: [], pointer: null });
    this.note = element("span", "legend");
    this.legend = element("div", "legend");
    this.canvas = shape("svg", { role: "img", "aria-label": title });
    const heading = element("div", "heading", element("h2", "", userText(title)), this.note);
    this.element = element("section", "card chart", heading, this.legend, this.canvas);
    const point = (at) => {
      this.pointer = at;
      this.draw();
    };
    this.canvas.onpointermove = (event) =>
      point(event.clientX - this.canvas.getBoundingClientRect().left);
    this.canvas.onpointerleave = () => point(null);
    new ResizeObserver(() => this.draw()).observe(this.canvas);
  }

  // Each series is {label, hue, values}; a value is null where there is none.
  show(times, series, note = "") {
    Object.assign(this, { times, series, usualNote: note });
    this.draw();
  }

  draw() {
    const { times } = this;
    const levels = this.levels();
    const widest = Math.max(...levels.map((level) => this.format(level).length));
    const left = 10 + LABEL_CHARACTER_WIDTH * widest;
    const right = Math.max(this.canvas.clientWidth - MARGIN.right, left + 1);
    const start = times[0] ?? 0;
    const end = Math.max(times.at(-1) ?? 0, start + 10);
    const tall = HEIGHT - MARGIN.top - MARGIN.bottom;
    const x = (time) => left + ((time - start) / (end - start)) * (right - left);
    const y = (value) => MARGIN.top + tall * (1 - (value - levels[0]) / (levels.at(-1) - levels[0]));

    const parts = levels.flatMap((level) => [
      shape("line", { class: "grid", x1: left, x2: right, y1: y(level), y2: y(level) }),
      shape("text", { x: left - 7, y: y(level) + 4, "text-anchor": "end" }, this.format(level)),
    ]);
    const least = (end - start) / Math.max((right - left) / 60, 1);
    const step = TIME_STEPS.find((each) => each >= least) ?? 86400 * Math.ceil(least / 86400);
    for (let time = Math.ceil(start / step) * step; x(time) < right - 16; time += step)
      parts.push(shape("text", { x: x(time), y: HEIGHT - 4, "text-anchor": "middle" }, clock(time)));
    parts.push(...(this.stacked ? this.bands(x, y) : this.traces(x, y, levels[0])));

    let shown = times.length - 1;
    const pointing = this.pointer !== null && times.length > 0;
    if (pointing) {
      const distances = times.map((time) => Math.abs(x(time) - this.pointer));
      shown = distances.indexOf(Math.min(...distances));
      const at = x(times[shown]);
      parts.push(shape("line", { class: "cursor", x1: at, x2: at, y1: MARGIN.top, y2: y(levels[0]) }));
    }
    this.canvas.replaceChildren(...parts);
    this.note.textContent = pointing ? `at ${clock(times[shown])}` : this.usualNote;
    this.legend.replaceChildren(
      ...this.series.map(({ label, hue, values }) => {
        const value = values[shown] ?? null;
        return swatch(hue, label, element("b", "", value === null ? NOTHING : this.format(value)));
      }),
    );
  }

  levels() {
    if (this.stacked) return [0, 0.25, 0.5, 0.75, 1];
    const all = this.series.flatMap(({ values }) => values).filter((value) => value !== null);
    if (this.fromZero || !all.length) all.push(0);
    return ticks(Math.min(...all), Math.max(...all), this.unit);
  }

  traces(x, y, floor) {
    return this.series.flatMap(({ hue, values }) =>
      stretches(values).flatMap((stretch) => {
        const line = `M${stretch.map((i) => `${x(this.times[i])},${y(values[i])}`).join("L")}h0`;
        const under = `V${y(floor)}H${x(this.times[stretch[0]])}Z`;
        return [
          shape("path", { class: `wash ${hue}`, d: line + under }),
          shape("path", { class: `trace ${hue}`, d: line }),
        ];
      }),
    );
  }

  bands(x, y) {
    let below = this.times.map(() => 0);
    const edge = (heights) => heights.map((height, i) => `${x(this.times[i])},${y(height)}`);
    return (this.times.length ? this.series : []).map(({ hue, values }) => {
      const above = below.map((height, i) => Math.min(height + values[i], 1));
      const outline = [...edge(above), ...edge(below).reverse()];
      below = above;
      return shape("path", { class: `band ${hue}`, d: `M${outline.join("L")}Z` });
    });
  }
}
