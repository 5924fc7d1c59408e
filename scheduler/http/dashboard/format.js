// Numbers as people read them.

export const NOTHING = "–";

export function bytes(amount) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  let unit = 0;
  for (; amount >= 1024 && unit < units.length - 1; unit++) amount /= 1024;
  return `${Number(amount.toFixed(unit && amount < 100 ? 1 : 0))} ${units[unit]}`;
}

export const speed = (amount) => `${bytes(amount)}/s`;
export const percent = (share) => `${Math.round(100 * share)}%`;
export const count = (amount) => amount.toLocaleString("en-US");
export const plural = (amount, noun) => `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds < 0.9995) return `${Number((1000 * seconds).toPrecision(seconds < 0.1 ? 2 : 3))} ms`;
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

// Such as 12:05 or 1:12:05.
export function clock(seconds) {
  const whole = Math.round(seconds);
  const two = (part) => String(part % 60).padStart(2, "0");
  const minutes = Math.floor(whole / 60);
  if (minutes < 60) return `${minutes}:${two(whole)}`;
  return `${Math.floor(minutes / 60)}:${two(minutes)}:${two(whole)}`;
}

// NaN and the infinities come as strings.
export function number(value) {
  if (typeof value !== "number") return value ?? NOTHING;
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-4 || size >= 1e7)) return value.toExponential(2);
  return size >= 1e4 ? count(Math.round(value)) : String(Number(value.toPrecision(4)));
}

// Runs of ranks, such as ["0–3", "7", "+12 more"].
export function runs(ranks, total) {
  const found = [];
  for (const rank of ranks) {
    if (found.at(-1)?.[1] === rank - 1) found.at(-1)[1] = rank;
    else found.push([rank, rank]);
  }
  const texts = found.map(([first, last]) => (first === last ? `${first}` : `${first}–${last}`));
  return total > ranks.length ? [...texts, `+${count(total - ranks.length)} more`] : texts;
}
