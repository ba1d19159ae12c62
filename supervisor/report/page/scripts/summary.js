// The top of the page: the figures, the job's condition and the split of its time.

function showFigures() {
  element("name").textContent = document.title = report.id;
  for (const [label, value] of [
    [report.outcome ? "Outcome" : "State", report.state + (report.exit_code ? ` (exit ${report.exit_code})` : "")],
    ["Wall time", brief(report.duration)],
    ["Attempts", count(report.attempts.length)],
    ["Last step", count(report.attempts.findLast((attempt) => attempt.last_step != null)?.last_step)],
    ["Kept step", count(report.kept_state?.step)],
    ["Steps lost", count(report.steps_lost) || (report.counts_steps && report.attempts.length > 1 && "not known")],
    ["Processes", count(lanes.length)],
    ["Nodes", count(report.nodes.length || 1)],
    ["Started", new Date(report.started * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" })],
  ].filter(([, value]) => value)) {
    const figure = add(element("figures"), "div");
    add(figure, "dt", label);
    add(figure, "dd", value);
  }
}

const unbroken = (text) => text.replace(/(?<=\d) (?=(s|min|h|d|MiB|GiB)\b)/g, "\u00a0");

function showCondition() {
  element("condition").classList.add(report.condition);
  element("answer").textContent = report.summary;
  for (const finding of report.findings) {
    const item = add(element("findings"), "li", unbroken(finding.text)), [first] = finding.processes;
    if (first && rankNames.includes(nameOf(first))) {
      add(item, "button", `Show ${nameOf(first)}`).onclick = () => show({ chosen: nameOf(first) });
    }
  }
}

function showTimeSpent() {
  const percent = (seconds) => (seconds < duration / 200 ? "under 1%" : `${Math.round((seconds / duration) * 100)}%`);
  const share = Math.round((report.time.training / duration) * 100);
  element("time").textContent = `${share}% of ${brief(report.duration)} went to ${report.counts_steps ? "training" : "running"}.`;
  for (const [part, label] of Object.entries(report.part_names)) {
    const seconds = report.time[part];
    if (seconds < 0.0005) continue;
    add(element("split"), "div", "", part).style.flexGrow = (seconds / duration) * 1000;
    const name = add(element("parts"), "span");
    add(name, "i", "", part);
    name.append(label[0].toUpperCase() + label.slice(1));
    add(element("parts"), "span", brief(seconds));
    add(element("parts"), "span", percent(seconds));
  }
}

function showCulprit(section, title, culprit) {
  section.replaceChildren();
  section.hidden = !culprit;
  if (!culprit) return;
  add(section, "h2", title);
  add(section, "p", culprit.headline);
  add(section, "pre", culprit.evidence);
  add(section, "p", culprit.advice ?? "");
}
