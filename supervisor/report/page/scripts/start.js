// Fills the page in, and keeps it in step with the view.

function showView() {
  const step = (view.to - view.from) / 200;
  element("range").textContent = `${moment(view.from, step)} to ${moment(view.to, step)}`;
  element("chosen").value = view.chosen;
  drawLanes();
}

function drawAll() {
  showView();
  drawPlots();
}

showFigures();
showCondition();
showTimeSpent();
showCulprit(element("culprit"), "The culprit", report.culprit);
showAttempts();
for (const name of rankNames) add(element("chosen"), "option", name).value = name;
element("choosing").hidden = rankNames.length < 2;
element("end").hidden = report.attempts.at(-1)?.halted == null;
drawAll();

element("chosen").onchange = (event) => show({ chosen: event.target.value });
element("whole").onclick = () => show({ from: 0, to: duration });
element("end").onclick = () => zoom(report.attempts.at(-1).halted, duration);
addEventListener("view", ({ detail }) => {
  drawAll();
  if (detail.chosen) scrollToLane(detail.chosen);
});
new ResizeObserver(() => element("plots").clientWidth !== plottedWidth && drawAll()).observe(element("plots"));
matchMedia("(prefers-color-scheme: dark)").onchange = drawAll;
