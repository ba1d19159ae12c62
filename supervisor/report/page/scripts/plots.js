// A plot for each measure. A few ranks get a line each. Many get a band and their median, and a line if they stand out.

const MOST_LINES = 8, MOST_OUTLIERS = 3, PLOT_HEIGHT = 170;
const short = (value) => count(Number(value.toPrecision(3)));
const size = (mib) => (mib >= 1024 ? `${short(mib / 1024)} GiB` : `${short(mib)} MiB`);
const percentage = (value) => `${short(value)}%`;
const SIZE_TICKS = Array.from({ length: 30 }, (_, power) => 2 ** power);
const isCounted = report.attempts.length > 1 && report.attempts.every(({ start_step }) => start_step == null);
/** `floor` is the least distance from the median that makes a rank stand out. `top` is the least height of the axis. */
const MEASURES = {
  rate: { title: "Steps a second", format: short },
  memory: { title: "Memory", format: size, floor: 32, ticks: SIZE_TICKS },
  step: { title: "Step", hint: isCounted ? "counted from the start of each attempt" : "", format: (step) => count(Math.round(step)), top: 5 },
  waited: { title: "Time kept waiting by others", hint: "a slow rank waits least", format: percentage, floor: 15, top: 100 },
  cpu: { title: "CPU", hint: "100% is one core", format: percentage, floor: 15, top: 100 },
  gpu: { title: "GPU use", format: percentage, floor: 15, top: 100 },
  gpu_memory: { title: "GPU memory", format: size, floor: 32, ticks: SIZE_TICKS },
};

const { times, lines, progress } = report.plots;
const rankNames = report.plots.ranks.map(nameOf);
const isBanded = rankNames.length > MOST_LINES;
const bands = isBanded ? Object.fromEntries(Object.entries(lines).map(([measure, ranks]) => [measure, bandOf(ranks)])) : {};
/** The ranks that always have a line, by their place in `rankNames`. A rank has one colour in all plots. */
const drawnRanks = isBanded ? standingOut() : rankNames.map((_, rank) => rank);
let charts = [], plottedWidth = 0;

function bandOf(ranks) {
  const band = { low: [], median: [], high: [] };
  times.forEach((_, point) => {
    const values = Float64Array.from(ranks.map((line) => line[point]).filter((value) => value != null)).sort();
    band.low.push(values[0] ?? null);
    band.median.push(values[values.length >> 1] ?? null);
    band.high.push(values.at(-1) ?? null);
  });
  return band;
}

/** The ranks that a finding names, and then those that are far from the median where most are near it. */
function standingOut() {
  const named = report.findings.filter(({ kind, processes }) => kind !== "failures" && processes.length <= MOST_LINES);
  const ranks = named.flatMap(({ processes }) => processes.slice(0, MOST_OUTLIERS).map((each) => rankNames.indexOf(nameOf(each))));
  const mean = (values) => values.reduce((sum, value) => sum + value, 0) / (values.length || 1);
  for (const [measure, { median }] of Object.entries(bands)) {
    const distances = lines[measure].map((line) => {
      const known = line.map((value, point) => (value == null ? null : value - median[point])).filter((each) => each != null);
      return Math.abs(mean(known));
    });
    const order = distances.map((_, rank) => rank).sort((a, b) => distances[b] - distances[a]);
    const usual = mean(median.filter((value) => value != null));
    const far = Math.max(5 * distances[order[order.length >> 1]], 0.15 * usual, MEASURES[measure].floor ?? 0);
    ranks.push(...order.slice(0, MOST_OUTLIERS).filter((rank) => distances[rank] > far));
  }
  return [...new Set(ranks)].filter((rank) => rank >= 0).slice(0, MOST_LINES - 1);
}

/** The lines to draw, with that of the chosen rank last. */
function rankLines() {
  const chosen = rankNames.indexOf(view.chosen);
  const all = drawnRanks.map((rank, place) => ({ rank, stroke: colour(`line${(place + Number(isBanded)) % MOST_LINES}`) }));
  if (chosen >= 0 && !drawnRanks.includes(chosen)) all.push({ rank: chosen, stroke: colour("line0") });
  return all.map((line) => ({ ...line, isChosen: line.rank === chosen })).sort((a, b) => a.isChosen - b.isChosen);
}

function drawLegend(shown) {
  const legend = element("legend");
  const entry = (tag, label, background, shape) => {
    const item = add(legend, tag);
    add(item, "i", "", shape).style.background = background;
    item.append(label);
    return item;
  };
  legend.replaceChildren();
  if (isBanded) {
    entry("span", `all ${count(rankNames.length)} ranks, lowest to highest`, `${colour("faint")}40`);
    entry("span", "median", colour("text"), "line");
  }
  for (const { rank, stroke, isChosen } of [...shown].sort((a, b) => a.rank - b.rank)) {
    const button = entry("button", rankNames[rank], stroke, "line");
    button.setAttribute("aria-pressed", isChosen);
    button.onclick = () => show({ chosen: isChosen ? "" : rankNames[rank] });
  }
  if (report.attempts.length > 1) entry("span", "restart", colour("restarting"));
  if (report.time.stalled) entry("span", "stall", colour("stalled"));
}

/** Shades restarts and stalls. Where there are too many for that, only a strip along the top marks them. */
function drawPauses(chart, withStepsLost) {
  const pen = chart.ctx, { left, top, width, height } = chart.bbox, pixel = uPlot.pxRatio;
  const xOf = (time) => Math.min(left + width, Math.max(left, chart.valToPos(time, "x", true)));
  const inView = (from, to) => to >= view.from && from <= view.to;
  const restarts = report.attempts.slice(1).filter(({ started }) => inView(started, started));
  const isCrowded = restarts.length > width / pixel / 12;
  pen.save();
  for (const part of ["restarting", "stalled"]) {
    const tint = colour(part);
    for (const { start, end } of report.periods.filter((each) => each.part === part && inView(each.start, each.end))) {
      const x = xOf(start), length = xOf(end) - x;
      pen.fillStyle = `${tint}30`;
      if (!isCrowded || length > 2 * pixel) pen.fillRect(x, top, Math.max(length, pixel), height);
      pen.fillStyle = isCrowded && part === "restarting" ? `${tint}70` : tint;
      pen.fillRect(x, top - 4 * pixel, Math.max(length, (isCrowded ? 1 : 2) * pixel), 4 * pixel);
    }
  }
  Object.assign(pen, { font: FONT.replace("12", 11 * pixel), fillStyle: colour("faint"), textAlign: "left", textBaseline: "top" });
  let writtenTo = -Infinity;
  for (const { started, steps_lost } of withStepsLost && !isCrowded ? restarts : []) {
    const label = `${count(steps_lost)} lost`, length = pen.measureText(label).width;
    const x = Math.min(xOf(started) + 3 * pixel, left + width - length);
    if (!steps_lost || x < writtenTo) continue;
    pen.fillText(label, x, top + 3 * pixel);
    writtenTo = x + length + 6 * pixel;
  }
  pen.restore();
}

/** The rank whose value is nearest to the pointer, whether or not it has a line. */
function rankAt(chart, measure) {
  const point = chart.cursor.idx, wanted = chart.posToVal(chart.cursor.top, "y");
  const distances = lines[measure].map((line) => (line[point] == null ? Infinity : Math.abs(line[point] - wanted)));
  const least = distances.reduce((a, b) => Math.min(a, b));
  return least === Infinity ? -1 : distances.indexOf(least);
}

function reading(chart, measure) {
  const point = chart.cursor.idx, { format } = MEASURES[measure];
  if (point == null) return "";
  const at = `at ${moment(chart.data[0][point], Math.max(0.1, (view.to - view.from) / 1000))}`;
  if (measure === "step") return chart.data[1][point] == null ? "" : `${format(chart.data[1][point])} ${at}`;
  const rank = rankAt(chart, measure);
  return rank < 0 ? "" : `${rankNames[rank]}: ${format(lines[measure][rank][point])} ${at}`;
}

function seriesOf(measure, shown) {
  // A value with no neighbour would have no line, so it gets a dot.
  const alone = (values) => values.flatMap((value, at) => (value != null && values[at - 1] == null && values[at + 1] == null ? [at] : []));
  const line = (values, stroke, width) => {
    const dots = alone(values);
    return { values, stroke, width, points: { show: false, filter: () => (dots.length ? dots : null), size: 4, fill: stroke } };
  };
  if (measure === "step") return [line(progress.steps, colour("training"), 2)];
  const band = bands[measure], edge = (values) => ({ values, stroke: `${colour("faint")}40`, width: 0.5, points: { show: false } });
  return [
    ...(band ? [edge(band.high), edge(band.low), line(band.median, colour("text"), 1.5)] : []),
    ...shown.map(({ rank, stroke, isChosen }) => line(lines[measure][rank], view.chosen && !isChosen ? `${stroke}77` : stroke, isChosen ? 2.5 : 1.5)),
  ];
}

function drawPlot(figure, measure, shown) {
  const { title, hint = "", format, top = 0, ticks } = MEASURES[measure], series = seriesOf(measure, shown);
  const heading = add(figure, "figcaption", "", "heading");
  add(heading, "h3", title);
  const readout = add(heading, "span", hint, "note");
  const axis = { font: FONT, stroke: colour("faint"), grid: { stroke: colour("grid"), width: 1 }, ticks: { show: false } };
  const timeAxis = (chart) => timeTicks(chart.bbox.width / uPlot.pxRatio);
  const heights = (_, low, high) => {
    if (measure === "step" && low > high / 2) return [low - 1, high + 1];
    const most = Math.max(top, high * 1.08) || 1;
    // A little below 0, so that a line at 0 is drawn whole.
    return [-most / 40, most];
  };
  const chart = new uPlot({
    width: figure.clientWidth,
    height: PLOT_HEIGHT,
    padding: [10, 26, 0, 0],
    legend: { show: false },
    cursor: { y: false, points: { show: false }, drag: { setScale: false }, bind: { dblclick: () => () => element("whole").click() } },
    scales: { x: { time: false, range: () => [view.from, view.to], min: view.from, max: view.to }, y: { range: heights } },
    axes: [
      { ...axis, size: 24, splits: (chart) => timeAxis(chart).map(({ at }) => at), values: (chart) => timeAxis(chart).map(({ label }) => label) },
      { ...axis, size: measure === "step" && progress.steps.some((step) => step >= 9e6) ? 96 : 68, space: 28, ...(ticks && { incrs: ticks }), values: (_, values) => values.map((value) => (value ? format(value) : "0")) },
    ],
    series: [{}, ...series.map(({ values, ...style }) => style)],
    bands: bands[measure] ? [{ series: [1, 2], fill: `${colour("faint")}40` }] : [],
    hooks: {
      drawAxes: [(chart) => drawPauses(chart, measure === "step")],
      setCursor: [(chart) => { readout.textContent = reading(chart, measure) || hint; }],
      setSelect: [(chart) => {
        const { left, width } = chart.select, [from, to] = [left, left + width].map((x) => chart.posToVal(x, "x"));
        // The plots are replaced, which has to wait until uPlot has dealt with the event.
        if (width > 4) setTimeout(show, 0, { from, to: Math.max(to, from + 0.002) });
      }],
    },
  }, [measure === "step" ? progress.times : times, ...series.map(({ values }) => values)], figure);
  chart.root.setAttribute("role", "img");
  chart.root.setAttribute("aria-label", `${title}, over time`);
  chart.over.onclick = () => {
    const name = measure !== "step" && rankNames.length > 1 && rankNames[rankAt(chart, measure)];
    if (name && chart.select.width <= 4) show({ chosen: name === view.chosen ? "" : name });
  };
  return chart;
}

function drawPlots() {
  const measures = Object.keys(MEASURES).filter((measure) => (measure === "step" ? progress.times.length : lines[measure]));
  const shown = rankLines(), holder = element("plots");
  for (const chart of charts) chart.destroy();
  holder.replaceChildren();
  // All have to be in the grid, at their full height, before any is measured. Else the page would also jump.
  const figures = measures.map((measure) => {
    const figure = add(holder, "figure");
    figure.id = `plot-${measure}`;
    figure.style.height = `${PLOT_HEIGHT + 22}px`;
    return figure;
  });
  charts = measures.map((measure, place) => drawPlot(figures[place], measure, shown));
  plottedWidth = holder.clientWidth;
  if (measures.length) drawLegend(shown);
  element("no-plots").textContent = !rankNames.length
    ? "There are no plots of the ranks: the run folder has no samples of their health. They have not run for long enough, or an earlier release ran the job."
    : report.counts_steps ? "" : "There is no plot of the step rate, since no steps were seen. A script can report them with rankwarden.heartbeat(step).";
}
