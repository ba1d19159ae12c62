// The table of attempts.

function showAttempts() {
  element("attempts").classList.toggle("no-steps", report.attempts.every((attempt) => attempt.last_step == null));
  report.attempts.forEach((attempt, index) => {
    const row = add(document.querySelector("tbody"), "tr"), next = report.attempts[index + 1];
    const button = add(add(row, "td"), "button", attempt.number);
    button.title = "Show how this attempt ended";
    button.onclick = () => {
      showCulprit(element("failure"), `The culprit of attempt ${attempt.number}`, attempt.culprit);
      zoom(attempt.failed ?? attempt.halted ?? attempt.started, next ? next.first_step ?? next.ready ?? next.started : duration);
    };
    add(row, "td", brief((attempt.ended ?? duration) - attempt.started));
    add(row, "td", [attempt.start_step, attempt.last_step].map(count).filter(Boolean).join(" to "), "steps");
    // Only the resume that follows shows how many steps an attempt's end has cost.
    add(row, "td", count(next?.steps_lost), "steps");
    for (const part of ["noticing", "stopping", "starting", "first_step"]) add(row, "td", brief(attempt.recovery?.[part]));
    add(row, "td", attempt.culprit?.headline ?? (next ? "a planned restart" : report.state));
  });
  const last = report.attempts.findLast((attempt) => attempt.culprit);
  if (last && !report.culprit) showCulprit(element("failure"), `The last failure, in attempt ${last.number}`, last.culprit);
}
