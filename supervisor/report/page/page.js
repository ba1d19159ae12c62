"use strict";
const element = (id) => document.getElementById(id);
const report = JSON.parse(element("data").textContent);
const lives = report.processes.map((row) => Object.fromEntries(report.columns.map((name, i) => [name, row[i]])));
const GUTTER = 170;
const KINDS = ["rank", "pool", "rpc", "sink"];

function brief(seconds) {
  if (seconds == null) return "";
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

function add(parent, tag, text = "") {
  const child = parent.appendChild(document.createElement(tag));
  child.textContent = text;
  return child;
}

// Lanes go from the first to stop down to the last, so a stop in order is a staircase.
const lanes = [];
{
  const byName = new Map();
  const culprits = new Map(report.attempts.map((attempt) => [attempt.number, attempt.culprit]));
  for (const life of lives) {
    const name = `${life.role === "default" ? "rank" : life.role} ${life.rank}`;
    if (!byName.has(name)) byName.set(name, lanes[lanes.push({ name, ...life, lives: [] }) - 1]);
    byName.get(name).lives.push(life);
    const culprit = culprits.get(life.attempt);
    life.isCulprit = Boolean(culprit) && culprit.pid === life.pid && culprit.role === life.role;
  }
  const roleOrder = (lane) => report.roles.findIndex((role) => role.name === lane.role);
  lanes.sort((a, b) => KINDS.indexOf(a.kind) - KINDS.indexOf(b.kind) || roleOrder(b) - roleOrder(a) || a.rank - b.rank);
}
const laneHeight = Math.min(20, Math.max(420 / lanes.length, Math.min(3, 12000 / lanes.length)));
const duration = Math.max(report.duration, 0.001);
let view = [0, duration];
let dragFrom = null;

const plotWidth = () => Math.max(50, element("scroller").clientWidth - GUTTER - 12);
const xOf = (time, width) => GUTTER + ((time - view[0]) / (view[1] - view[0])) * width;
const timeOf = (x) => view[0] + ((x - GUTTER) / plotWidth()) * (view[1] - view[0]);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

function blank(id, height) {
  const canvas = element(id), width = element("scroller").clientWidth;
  const scale = height > 4000 ? 1 : devicePixelRatio;
  Object.assign(canvas, { width: width * scale, height: height * scale });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const pen = canvas.getContext("2d");
  pen.scale(scale, scale);
  pen.font = "12px system-ui, sans-serif";
  pen.textBaseline = "middle";
  return pen;
}

function draw() {
  element("lanes").style.height = `${lanes.length * laneHeight + 4}px`;
  const pen = blank("lanes", lanes.length * laneHeight + 4), axis = blank("axis", 20), width = plotWidth();
  const colours = Object.fromEntries(["starting", "running", "stopping", "culprit", "faint", "rule"].map((name) => [name, colour(name)]));
  const rough = (view[1] - view[0]) / Math.max(2, width / 110), power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].find((factor) => factor * power >= rough) * power;
  axis.fillStyle = colours.faint;
  pen.fillStyle = colours.rule;
  for (let tick = Math.ceil(view[0] / step); tick * step <= view[1]; tick++) {
    const x = xOf(tick * step, width);
    pen.fillRect(x, 0, 1, lanes.length * laneHeight);
    if (x < GUTTER + width - 40) axis.fillText(`${(tick * step).toFixed(Math.max(0, -Math.floor(Math.log10(step))))} s`, x, 10);
  }

  const bar = (lane, from, to, name, least = 0, spread = 0) => {
    if (to < view[0] || from > view[1]) return;
    const left = xOf(Math.max(from, view[0]), width), length = Math.max(least, xOf(Math.min(to, view[1]), width) - left);
    pen.fillStyle = colours[name];
    pen.fillRect(left, lane * laneHeight + 2 - spread, length, laneHeight * (laneHeight > 6 ? 0.75 : 1) + 2 * spread);
  };
  const firstSteps = new Map(report.attempts.map((attempt) => [attempt.number, attempt.first_step]));
  let labelledTo = -Infinity;
  lanes.forEach((lane, index) => {
    for (const life of lane.lives) {
      const end = life.exited ?? duration;
      const atWork = life.kind === "rank" && report.counts_steps ? firstSteps.get(life.attempt) : life.ready;
      bar(index, life.started, end, "starting", 1);
      if (atWork != null && atWork < end) bar(index, Math.max(atWork, life.started), end, "running");
      if (life.signalled != null) bar(index, life.signalled, end, "stopping", 1.5);
    }
    const y = index * laneHeight + Math.max(7, laneHeight / 2);
    if (y - labelledTo >= 14) {
      labelledTo = y;
      pen.fillStyle = colours.faint;
      pen.fillText(lane.name + (report.nodes.length ? `  (node ${lane.lives.at(-1).node})` : ""), 0, y, GUTTER - 8);
    }
  });
  // Last and larger, so that one thin lane among a thousand still shows.
  lanes.forEach((lane, index) => {
    for (const life of lane.lives.filter((each) => each.isCulprit)) {
      bar(index, life.raised ?? life.exited ?? duration, life.exited ?? duration, "culprit", 5, laneHeight > 6 ? 0 : 2);
    }
  });
  element("range").textContent = `${view[0].toFixed(3)} s to ${view[1].toFixed(3)} s`;
}

function zoom(from, to) {
  const margin = Math.max((to - from) * 0.08, 0.002);
  view = [Math.max(0, from - margin), to + margin];
  draw();
}

function showCulprit(title, culprit) {
  element("verdict").hidden = !culprit;
  element("verdict-title").textContent = title;
  for (const part of ["headline", "evidence", "advice"]) element(part).textContent = culprit?.[part] ?? "";
}

element("name").textContent = document.title = report.id;
for (const [label, value] of [
  ["Outcome", report.state + (report.exit_code ? ` (exit ${report.exit_code})` : "")],
  ["Wall time", brief(report.duration)],
  [report.counts_steps ? "Spent training" : "Spent running", `${Math.round(report.training_share * 100)}%`],
  ["Attempts", report.attempts.length],
  ["Processes", lanes.length],
  ...(report.kept_state ? [["Kept step", report.kept_state.step], ["Steps lost", report.kept_state.steps_lost]] : []),
  ["Nodes", report.nodes.length || 1],
  ["Started", new Date(report.started * 1000).toLocaleString()],
]) {
  const figure = add(element("figures"), "div");
  add(figure, "dt", label);
  add(figure, "dd", value);
}

report.attempts.forEach((attempt, index) => {
  const row = add(document.querySelector("tbody"), "tr"), next = report.attempts[index + 1];
  const button = add(add(row, "td"), "button", attempt.number);
  button.title = "Show how this attempt ended";
  button.onclick = () => {
    if (attempt.culprit) showCulprit(`The culprit of attempt ${attempt.number}`, attempt.culprit);
    zoom(attempt.failed ?? attempt.halted ?? attempt.started, next ? next.first_step ?? next.ready ?? next.started : duration);
  };
  add(row, "td", brief((attempt.ended ?? duration) - attempt.started));
  for (const part of ["noticing", "stopping", "starting", "first_step"]) add(row, "td", brief(attempt.recovery?.[part]));
  add(row, "td", attempt.culprit?.headline ?? (next ? "a planned restart" : report.state));
});

element("whole").onclick = () => zoom(0, duration);
element("end").onclick = () => zoom(report.attempts.at(-1)?.halted ?? 0, duration);
element("lanes").onpointerdown = (event) => { dragFrom = event.offsetX; };
element("lanes").onpointerup = (event) => {
  const ends = [timeOf(dragFrom), timeOf(event.offsetX)];
  if (dragFrom !== null && Math.abs(event.offsetX - dragFrom) > 4) zoom(Math.min(...ends), Math.max(...ends));
  dragFrom = null;
};
element("lanes").onpointermove = (event) => {
  const lane = lanes[Math.floor((event.offsetY - 2) / laneHeight)], time = timeOf(event.offsetX);
  const life = lane?.lives.findLast((each) => each.started <= time);
  if (!life) return;
  const moments = ["started", "ready", "raised", "signalled", "killed", "exited"].filter((name) => life[name] != null);
  const status = life.status == null ? "" : life.status < 0 ? `, by signal ${-life.status}` : `, with code ${life.status}`;
  element("detail").textContent = `${lane.name}, attempt ${life.attempt}, node ${life.node}, pid ${life.pid}: `
    + moments.map((name) => `${name} at ${life[name].toFixed(3)} s`).join(", ") + status;
};
onresize = draw;
matchMedia("(prefers-color-scheme: dark)").onchange = draw;

const lastFailed = report.attempts.findLast((attempt) => attempt.culprit);
showCulprit(report.culprit ? "The culprit" : `The last failure, in attempt ${lastFailed?.number}`, report.culprit ?? lastFailed?.culprit);
draw();
