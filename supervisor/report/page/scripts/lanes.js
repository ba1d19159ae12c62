// A lane for each process. They go from the first to stop down to the last, so a stop in order is a staircase.

const KINDS = ["rank", "pool", "rpc", "sink"];
const attemptsByNumber = new Map(report.attempts.map((attempt) => [attempt.number, attempt]));
const lanes = lanesOf(report.processes.map((row) => Object.fromEntries(report.columns.map((name, i) => [name, row[i]]))));
const laneHeight = Math.min(20, Math.max(300 / lanes.length, Math.min(3, 12000 / lanes.length)));
let dragFrom = null;

function lanesOf(lives) {
  const byName = new Map();
  for (const life of lives) {
    const name = nameOf(life), culprit = attemptsByNumber.get(life.attempt)?.culprit;
    if (!byName.has(name)) byName.set(name, { name, ...life, lives: [] });
    byName.get(name).lives.push(life);
    life.isCulprit = Boolean(culprit) && culprit.pid === life.pid && culprit.role === life.role;
  }
  const roleOrder = (lane) => report.roles.findIndex((role) => role.name === lane.role);
  return [...byName.values()].sort((a, b) => KINDS.indexOf(a.kind) - KINDS.indexOf(b.kind) || roleOrder(b) - roleOrder(a) || a.rank - b.rank);
}

/** Where the bars begin, to the right of the lanes' names, and how wide they may be. */
function laneArea() {
  const whole = element("scroller").clientWidth, left = Math.min(report.nodes.length ? 170 : 110, whole / 4);
  return { left, width: Math.max(50, whole - left - 12) };
}

function timeOf(x) {
  const { left, width } = laneArea();
  return view.from + (Math.max(0, x - left) / width) * (view.to - view.from);
}

function blank(id, height) {
  const canvas = element(id), width = element("scroller").clientWidth;
  const scale = height > 4000 ? 1 : devicePixelRatio;
  Object.assign(canvas, { width: width * scale, height: height * scale });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const pen = canvas.getContext("2d");
  pen.scale(scale, scale);
  return Object.assign(pen, { font: FONT, textBaseline: "middle" });
}

function drawLanes() {
  // The height comes first, since a scroll bar changes the width.
  element("lanes").style.height = `${lanes.length * laneHeight + 4}px`;
  const pen = blank("lanes", lanes.length * laneHeight + 4), axis = blank("axis", 20), { left, width } = laneArea();
  const xOf = (time) => left + ((time - view.from) / (view.to - view.from)) * width;
  const [starting, running, stopping, culprit, paper] = ["starting", "training", "restarting", "stalled", "paper"].map(colour);
  const bar = (top, height, from, to, fill, least = 0) => {
    if (to < view.from || from > view.to) return;
    const x = xOf(Math.max(from, view.from));
    pen.fillStyle = fill;
    pen.fillRect(x, top + 2, Math.max(least, xOf(Math.min(to, view.to)) - x), height);
  };
  // A stop is widened to be seen, unless that would hide the attempts between the stops.
  const isCrowded = report.attempts.filter(({ started }) => started >= view.from && started <= view.to).length > width / 12;
  const bars = (top, height, started, atWork, signalled, end) => {
    const until = Math.min(signalled ?? end, end), began = Math.min(Math.max(atWork ?? until, started), until);
    bar(top, height, started, began, starting, isCrowded ? 0 : 1);
    bar(top, height, began, until, running);
    if (signalled != null) bar(top, height, until, end, stopping, isCrowded ? 0 : 1.5);
  };
  // Bars that share a pixel are added up. Painted over each other, they would make stripes that mean nothing.
  pen.globalCompositeOperation = isCrowded ? "lighter" : "source-over";
  const outlined = new Set(report.outlined), groupHeight = lanes.filter(({ kind }) => kind !== "sink").length * laneHeight;
  for (const attempt of report.attempts.filter(({ number }) => outlined.has(number))) {
    const atWork = report.counts_steps ? attempt.first_step : attempt.ready;
    bars(0, groupHeight, attempt.started, atWork, attempt.halted, attempt.ended ?? attempt.halted ?? attempt.started);
  }
  const thickness = laneHeight * (laneHeight > 6 ? 0.75 : 1), spread = laneHeight > 6 ? 0 : 2;
  lanes.forEach((lane, index) => {
    for (const life of lane.lives.filter(({ attempt, kind }) => kind === "sink" || !outlined.has(attempt))) {
      const end = life.exited ?? duration;
      const atWork = life.kind === "rank" && report.counts_steps ? attemptsByNumber.get(life.attempt)?.first_step : life.ready;
      bars(index * laneHeight, thickness, life.started, atWork, life.signalled, end);
    }
  });
  pen.globalCompositeOperation = "destination-over";
  axis.fillStyle = colour("faint");
  pen.fillStyle = colour("rule");
  for (const { at, label } of timeTicks(width)) {
    pen.fillRect(xOf(at), 0, 1, lanes.length * laneHeight);
    if (xOf(at) + axis.measureText(label).width < left + width + 12) axis.fillText(label, xOf(at), 10);
  }
  pen.globalCompositeOperation = "source-over";
  // Last and larger, so that one thin lane among a thousand still shows.
  lanes.forEach((lane, index) => {
    for (const life of lane.lives.filter((each) => each.isCulprit)) {
      const end = life.exited ?? duration;
      if (spread) bar(index * laneHeight - spread - 1, thickness + 2 * spread + 2, life.raised ?? end, end, paper, isCrowded ? 4 : 6);
      bar(index * laneHeight - spread, thickness + 2 * spread, life.raised ?? end, end, culprit, isCrowded ? 3 : 5);
    }
  });
  drawLaneNames(pen, left, width);
  element("outlined").textContent = outlined.size
    ? `To keep this page small, ${count(outlined.size)} of the attempts are drawn as a whole, with their culprits. rankwarden report --json has every process.`
    : "";
}

function drawLaneNames(pen, left, width) {
  const chosen = lanes.findIndex(({ name }) => name === view.chosen), faint = colour("faint");
  const middle = (index) => Math.max(7, (index + 0.5) * laneHeight);
  let labelledTo = -Infinity;
  lanes.forEach((lane, index) => {
    const y = middle(index), hidesChosen = chosen >= 0 && Math.abs(y - middle(chosen)) < 14;
    if (index !== chosen && (y - labelledTo < 14 || hidesChosen)) return;
    labelledTo = y;
    pen.fillStyle = index === chosen ? colour("text") : faint;
    pen.fillText(lane.name + (report.nodes.length ? `  (node ${lane.lives.at(-1).node})` : ""), 0, y, left - 8);
  });
  pen.strokeStyle = colour("text");
  if (chosen >= 0) pen.strokeRect(left - 1.5, chosen * laneHeight + 0.5, width + 3, laneHeight * (laneHeight > 6 ? 0.75 : 1) + 3);
}

function scrollToLane(name) {
  element("scroller").scrollTop = lanes.findIndex((lane) => lane.name === name) * laneHeight - element("scroller").clientHeight / 2;
}

element("lanes").onpointerdown = (event) => { dragFrom = event.offsetX; };
element("lanes").onpointerup = (event) => {
  const ends = [timeOf(dragFrom), timeOf(event.offsetX)];
  if (dragFrom !== null && Math.abs(event.offsetX - dragFrom) > 4) zoom(Math.min(...ends), Math.max(...ends));
  dragFrom = null;
};
element("lanes").onpointermove = (event) => {
  const lane = lanes[Math.floor((event.offsetY - 2) / laneHeight)], time = timeOf(event.offsetX);
  const life = lane?.lives.findLast((each) => each.started <= time), attempt = report.attempts.findLast((each) => each.started <= time);
  if (!life) return;
  if (life.kind !== "sink" && life.attempt !== attempt?.number && report.outlined.includes(attempt?.number)) {
    element("detail").textContent = `Attempt ${attempt.number}: ${attempt.culprit?.headline ?? "ended by a planned restart"}`;
    return;
  }
  const moments = ["started", "ready", "raised", "signalled", "killed", "exited"].filter((name) => life[name] != null);
  const status = life.status == null ? "" : life.status < 0 ? `, by signal ${-life.status}` : `, with code ${life.status}`;
  element("detail").textContent = `${lane.name}, attempt ${life.attempt}, node ${life.node}, pid ${life.pid}: `
    + moments.map((name) => `${name} at ${moment(life[name], 0.001)}`).join(", ") + status;
};
