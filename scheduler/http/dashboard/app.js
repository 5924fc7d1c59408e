// Asks the scheduler once a second, and says so when it no longer answers.

import { duration } from "./format.js";
import { Keys } from "./keys.js";
import { Nodes } from "./nodes.js";
import { clearCharts, showOverview, showState, showVerdict } from "./overview.js";
import { showReplicas } from "./replicas.js";

const INTERVAL_MS = 1000;
const PATIENCE_MS = 8000;

const main = document.querySelector("main");
const gone = document.getElementById("gone");
let latest = null;
let heardAt = null;
let offset = 0;
let timer = null;
let hurry = false;

class Unanswered extends Error {}

async function get(path) {
  // Not relative to the page's own URL, which may hold a password that fetch would refuse.
  const url = new URL(path, location.origin + location.pathname);
  try {
    const response = await fetch(url, { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (response.ok) return await response.json();
  } catch {
    // However it failed, the scheduler did not answer.
  }
  throw new Unanswered();
}

function refresh() {
  hurry = true;
  if (timer === null) return;
  clearTimeout(timer);
  poll();
}

function turnTo(first) {
  offset = first;
  refresh();
}

const keys = new Keys(get, refresh);
const panels = [new Nodes("worker", turnTo), new Nodes("server", turnTo)];
const hasEnded = () => latest?.state === "finished" || latest?.state === "failed";

async function update() {
  const first = offset;
  const [status, history] = await Promise.all([get(`status?offset=${first}`), get("history")]);
  if (latest && status.run !== latest.run) {
    clearCharts();
    offset = 0;
  }
  latest = status;
  heardAt = new Date();
  gone.hidden = true;
  main.hidden = document.getElementById("verdict").hidden = false;
  main.classList.remove("stale");
  showOverview(status, history);
  for (const panel of panels) panel.show(status, first);
  showReplicas(status);
  await keys.update();
}

function showGone() {
  main.classList.add("stale");
  if (hasEnded()) return;
  const sentence = latest
    ? `the scheduler has not answered for ${duration((Date.now() - heardAt) / 1000)}: the job has ` +
      `ended, or is out of reach. At ${heardAt.toLocaleTimeString()} it said: ${latest.diagnosis}`
    : "the scheduler does not answer: the job has ended, or is out of reach";
  showState("gone");
  showVerdict(gone, "bad", "The job is gone", sentence);
  gone.hidden = false;
  document.getElementById("verdict").hidden = true;
}

async function poll() {
  const began = performance.now();
  timer = null;
  hurry = false;
  try {
    await update();
  } catch (error) {
    if (!(error instanceof Unanswered)) throw error;
    showGone();
  } finally {
    timer = setTimeout(poll, hurry ? 0 : began + INTERVAL_MS - performance.now());
  }
}

poll();
