// The top of the page: the diagnosis, the main figures, the plots and the waits.

import { Chart } from "./chart.js";
import { element, fill, userText } from "./dom.js";
import * as format from "./format.js";

const FINDINGS = {
  starting: ["calm", "Starting"],
  missing: ["warn", "Waiting for nodes to join"],
  silent: ["bad", "A node is silent"],
  stalled: ["bad", "Stalled"],
  slow_worker: ["warn", "Slow worker"],
  slow_link: ["warn", "Slow link"],
  busy_server: ["warn", "Busy server"],
  transfer: ["calm", "Limited by transfer"],
  uneven: ["calm", "Uneven steps"],
  healthy: ["good", "Healthy"],
  finished: ["good", "Finished"],
  failed: ["bad", "Failed"],
  serving: ["good", "Serving"],
  no_checkpoint: ["calm", "Waiting for a checkpoint"],
  behind: ["bad", "Not following the directory"],
};
const STATE_TONES = { running: "good", finished: "good", failed: "bad", gone: "bad" };
const DEEDS = {
  join: "to join",
  connect: "to reach the servers",
  init: "to init",
  round: "to push",
  staleness: "to catch up on",
  transfer: "to answer on",
  checkpoint: "to finish with the checkpoint",
};
// A wait shorter than this is how any step looks.
const LONG_WAIT_S = 2;

export const toneOf = (status) => FINDINGS[status.finding][0];

export function showVerdict(section, tone, title, sentence) {
  section.className = `verdict ${tone}`;
  section.firstElementChild.textContent = title;
  fill(section.lastElementChild, `${sentence[0].toUpperCase()}${sentence.slice(1)}.`);
  document.title = `${title} · pskv`;
}

export function showState(state) {
  const tone = STATE_TONES[state] ?? "calm";
  fill(document.getElementById("state"), element("span", `pill ${tone}`, state));
}

const figure = (title, value, detail) =>
  element("div", "", element("dt", "", title), element("dd", "", value, element("small", "", detail)));

function servingFigures({ serving, num_observers, num_servers }) {
  const isEmpty = serving.checkpoint === null;
  const steps = isEmpty ? [format.NOTHING] : serving.checkpoint.split("/");
  const name = steps.pop().replace(/^checkpoint-0*(?=\d)/, "");
  return [
    figure("Checkpoint", userText(name), userText(steps.join("/"))),
    figure("Age", isEmpty ? format.NOTHING : format.duration(serving.age_s), "since it was saved"),
    figure("Observers", format.count(num_observers), `of ${format.plural(num_servers, "server")}`),
  ];
}

function showFigures(status, history) {
  const { totals } = status;
  const lately = (values) => values.slice(-3).reduce((sum, v, _, all) => sum + v / all.length, 0);
  const traffic = (title, name) =>
    figure(
      title,
      format.speed(lately(history[`${name}_bytes_per_s`])),
      `${format.bytes(totals[`${name}_bytes`])} in all`,
    );
  const updating = status.step_s !== null && lately(history.updates_per_s) > 0;
  // A line may break between these counts, but not within one.
  const also = (count, noun) => (count ? `, ${format.plural(count, noun).replace(" ", "\u00a0")}` : "");
  const rows = also(totals.rows, "row") + also(totals.candidates, "candidate");
  const observers = status.num_observers ? `, ${format.plural(status.num_observers, "observer")}` : "";
  const trainingFigures = () => [
    figure("Workers", format.count(status.num_workers), `and ${format.plural(status.num_servers, "server")}${observers}`),
    figure("Step", updating ? format.duration(status.step_s) : format.NOTHING, format.plural(totals.updates, "key update")),
    traffic("Pushed", "pushed"),
    traffic("Pulled", "pulled"),
  ];
  const passed = status.serving ? "" : `${format.plural(status.generation, "barrier")} passed`;
  fill(
    document.getElementById("figures"),
    ...(status.serving ? servingFigures(status) : trainingFigures()),
    figure("Stored", format.bytes(totals.stored_bytes), format.plural(status.num_keys, "key") + rows),
    figure("Up for", format.duration(status.uptime_s), passed),
  );
}

const charts = new Map();

function chart(id, title, options) {
  if (!charts.has(id)) {
    charts.set(id, new Chart(title, options));
    document.getElementById("charts").append(charts.get(id).element);
  }
  return charts.get(id);
}

export function clearCharts() {
  charts.clear();
  document.getElementById("charts").replaceChildren();
}

function showCharts(status, history) {
  const times = history.uptime_s;
  const series = (label, hue, values) => ({ label, hue, values });
  chart("throughput", "Throughput", { format: format.speed, fromZero: true, unit: 1024 }).show(times, [
    series("pushed", "transfer", history.pushed_bytes_per_s),
    series("pulled", "second", history.pulled_bytes_per_s),
  ]);
  chart("split", "Where the workers' time goes", { format: format.percent, stacked: true }).show(
    times,
    ["computing", "waiting", "transfer"].map((part) => series(part, part, history[part])),
  );
  for (const [name, { mean, min, max }] of Object.entries(status.reported)) {
    const spread = min === max ? "" : `workers: ${format.number(min)} to ${format.number(max)}`;
    const values = Object.hasOwn(history.reported, name) ? history.reported[name] : times.map(() => null);
    chart(`reported ${name}`, name, { format: format.number }).show(
      times,
      [series("mean", "transfer", values)],
      typeof mean === "string" ? `now ${mean}` : spread,
    );
  }
}

function party(role, ranks, total, tone) {
  if (!total) return [];
  const chips = format.runs(ranks, total).map((run) => element("span", `chip ${tone}`, run));
  return [element("span", "", total > 1 ? `${role}s` : role), ...chips];
}

function describeWait(wait) {
  const tone = wait.seconds >= LONG_WAIT_S ? "bad" : "warn";
  const words = (text) => element("span", "quiet", text);
  const waiting = party("worker", wait.workers, wait.num_workers, "quiet");
  return element(
    "li",
    "",
    element("time", "", format.duration(wait.seconds)),
    ...(waiting.length ? waiting : [element("span", "", "the job")]),
    words(wait.num_workers > 1 ? "wait for" : "waits for"),
    ...party("worker", wait.missing, wait.num_missing, tone),
    ...party("server", wait.missing_servers, wait.num_missing_servers, tone),
    words(DEEDS[wait.kind] ?? `to reach ${wait.kind}`),
    wait.key === null ? "" : userText(wait.key, "name"),
  );
}

// Waits that differ only in their key are one line: a step has one for each layer.
function showWaits(status) {
  const groups = new Map();
  for (const wait of status.waiting) {
    const who = JSON.stringify([wait.kind, wait.workers, wait.missing, wait.missing_servers]);
    groups.set(who, [...(groups.get(who) ?? []), wait]);
  }
  const lines = [...groups.values()].map(([oldest, ...rest]) => {
    const line = describeWait(oldest);
    if (rest.length) line.append(element("span", "quiet", "and other keys"));
    return line;
  });
  const section = document.getElementById("waiting");
  if (lines.length > 2) section.classList.add("crowded");
  const nobody = element("li", "quiet", "Nobody is waiting at this instant.");
  fill(section.querySelector("ul"), ...(lines.length ? lines : [nobody]));
}

export function showOverview(status, history) {
  showState(status.state);
  const job = status.job ? `job ${status.job} · ` : "";
  fill(document.getElementById("identity"), `${job}scheduler on ${status.host}`);
  showVerdict(document.getElementById("verdict"), ...FINDINGS[status.finding], status.diagnosis);
  showFigures(status, history);
  for (const id of ["charts", "waiting"]) document.getElementById(id).hidden = Boolean(status.serving);
  if (status.serving) return;
  showCharts(status, history);
  showWaits(status);
}
