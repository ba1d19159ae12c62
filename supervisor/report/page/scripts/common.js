// What the other scripts share. They are joined into one, in the order that `page/__init__.py` gives.
"use strict";
const element = (id) => document.getElementById(id);
const report = JSON.parse(element("data").textContent);
const duration = Math.max(report.duration, 0.001);
const FONT = "12px system-ui, sans-serif";
const UNITS = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
/** The seconds that two ticks of a time axis may be apart. */
const TICKS = [
  ...[0.001, 0.01, 0.1, 1].flatMap((power) => [power, 2 * power, 5 * power]), 10, 15, 30,
  ...[1, 2, 5, 10, 15, 30].map((minutes) => minutes * 60),
  ...[1, 2, 3, 6, 12].map((hours) => hours * 3600),
  ...[1, 2, 5, 10, 20, 50, 100, 1000].map((days) => days * 86400),
];

/** The span of time that the plots and lanes show, and the name of the rank that is picked out. */
const view = { from: 0, to: duration, chosen: "" };

function show(change) {
  Object.assign(view, change);
  dispatchEvent(new CustomEvent("view", { detail: change }));
}

function zoom(from, to) {
  const margin = Math.max((to - from) * 0.08, 0.002);
  show({ from: Math.max(0, from - margin), to: to + margin });
}

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const nameOf = (process) => `${process.role === "default" ? "rank" : process.role} ${process.rank}`;
const count = (number) => number?.toLocaleString("en-US") ?? "";

/** All text reaches the page through this, so none is taken for markup. */
function add(parent, tag, text = "", className = "") {
  const child = parent.appendChild(document.createElement(tag));
  child.textContent = text;
  if (className) child.className = className;
  return child;
}

function brief(seconds) {
  if (seconds == null) return "";
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  const [size, unit] = UNITS.find(([size]) => seconds >= 2 * size) ?? UNITS.at(-1);
  return `${(seconds / size).toFixed(1)} ${unit}`;
}

/** A time from the job's start, such as `2 h 30 min`, exact to `step` seconds. */
function moment(seconds, step) {
  const least = step < 1 ? 10 ** Math.floor(Math.log10(step) + 1e-9) : UNITS.find(([size]) => step >= size)[0];
  let rest = Math.round(seconds / least) * least;
  const parts = UNITS.map(([size, unit]) => {
    const amount = size > 1 ? Math.floor(rest / size + 1e-9) : Number(rest.toFixed(3));
    rest -= amount * size;
    return amount > 0 ? `${amount} ${unit}` : "";
  });
  return parts.filter(Boolean).join(" ") || "0";
}

/** The ticks of a time axis that is `width` pixels wide, far enough apart for their labels. */
function timeTicks(width) {
  for (const step of TICKS) {
    const pixels = (step / (view.to - view.from)) * width, ticks = [];
    if (pixels < 60) continue;
    for (let tick = Math.ceil(view.from / step); tick * step <= view.to; tick++) {
      ticks.push({ at: tick * step, label: moment(tick * step, step) });
    }
    if (ticks.every(({ label }) => label.length * 7 + 16 < pixels)) return ticks;
  }
  return [];
}
