"""Whether a job is healthy, in plain words, and what speaks against it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from . import trends
from .setbacks import straggling_ranks
from .wording import Entry, culprit_line, plain, plural, several, span, who

#: A finding names this many ranks or warnings in its text, and counts the rest.
_NAMED = 4
_MEMORIES = {"memory": "memory", "gpu_memory": "GPU memory"}
_TOLD_OTHERWISE = ("group_still", "straggler")
_ENDINGS = {"completed": "It completed", "stopped": "It was stopped", "preempted": "It was preempted"}


class _Finding(NamedTuple):
    kind: str
    #: A few words for the summary.
    label: str
    text: str
    #: The worst first.
    processes: Sequence[Entry] = ()


def condition(report: Entry, warnings: Sequence[Entry]) -> dict[str, Any]:
    """`warnings` are those of the status."""
    findings = [
        *_failures(report),
        *_stalls(report),
        *_growing_memory(report),
        *_slow_ranks(report),
        *_slowdown(report),
        *_open_warnings(warnings),
    ]
    level, summary = _summary(report, findings)
    listed = [
        {
            "kind": each.kind,
            "text": plain(each.text),
            "processes": [{"role": process["role"], "rank": process["rank"]} for process in each.processes],
        }
        for each in findings
    ]
    return {"condition": level, "summary": summary, "findings": listed}


def _summary(report: Entry, findings: Sequence[_Finding]) -> tuple[str, str]:
    state, periods = report["state"], report["periods"]
    if state == "failed":
        return "unhealthy", "No. It failed."
    if state == "crashed":
        return "unhealthy", "No. Its supervisor died, and recorded no outcome."
    if state == "stalled" and periods:
        return "unhealthy", f"No. It has made no progress for {span(periods[-1]['end'] - periods[-1]['start'])}."
    doing = _ENDINGS.get(state) or ("It is a spare" if state == "spare" else f"It is {state}")
    if state in ("starting", "waiting", "spare") and len(report["attempts"]) <= 1 and not report["training"]:
        return "unknown", f"It is too early to say. {doing}."
    if findings:
        return "doubtful", f"Not entirely. {doing}, with {_and(each.label for each in findings)}."
    if report["outcome"] is None and not report["counts_steps"]:
        return "unknown", f"It is hard to say. {doing} and nothing has failed, but it has shown no steps."
    return "healthy", f"Yes. {doing}, and nothing {'stood' if report['outcome'] else 'stands'} out."


def _failures(report: Entry) -> Iterator[_Finding]:
    roles, lost = report["roles"], report["steps_lost"]
    culprits = [attempt["culprit"] for attempt in report["attempts"] if attempt["culprit"]]
    cost = f", which cost {plural(lost, 'step')}" if lost else ""
    if len(culprits) > 1:
        causes = Counter(each["cause"] for each in culprits).most_common()
        listed = ", ".join(f"{cause}: {count}" for cause, count in causes)
        text = f"{len(culprits)} attempts failed ({listed}){cost}."
        named = Counter((each["role"], each["rank"]) for each in culprits if each["role"] is not None)
        hosts = Counter(each["host"] for each in culprits if each["host"] and len(report["nodes"]) > 1)
        suspects = [{"role": role, "rank": rank} for (role, rank), n in named.items() if 2 * n > len(culprits)]
        if suspects:
            text += f" In {max(named.values())} of them the culprit was {who(suspects[0], roles)}."
        elif 2 * max(hosts.values(), default=0) > len(culprits):
            text += " In {1} of them the culprit was on {0}.".format(*hosts.most_common(1)[0])
        yield _Finding("failures", f"{len(culprits)} failures", text, suspects)
    elif culprit := next(iter(culprits), report["culprit"]):
        text = f"There was a failure{cost}: {culprit_line(culprit, roles)[:200]}"
        yield _Finding("failures", "1 failure", text, [culprit] if culprit["role"] is not None else [])
    elif lost:
        yield _Finding("steps_lost", "lost steps", f"Stopping and restarting cost {plural(lost, 'step')}.")


def _stalls(report: Entry) -> Iterator[_Finding]:
    if lengths := [each["end"] - each["start"] for each in report["periods"] if each["part"] == "stalled"]:
        text = f"It made no progress for {span(sum(lengths))}"
        text += f", in {len(lengths)} stalls. The longest took {span(max(lengths))}." if len(lengths) > 1 else "."
        yield _Finding("stalls", plural(len(lengths), "stall"), text)


def _growing_memory(report: Entry) -> Iterator[_Finding]:
    for measure, name in _MEMORIES.items():
        found = [(rank, each) for rank in report["health"] if (each := trends.memory_growth(rank["samples"], measure))]
        if not found:
            continue
        found.sort(key=lambda each: each[1].first - each[1].last)
        ranks, most = [rank for rank, _ in found], found[0][1]
        text = f"The {name} of {_names(ranks, report)} grew steadily, which may be a leak: "
        text += f"from {_size(most.first)} to {_size(most.last)} in {span(most.seconds)}"
        text += f" for {who(ranks[0], report['roles'])}." if len(ranks) > 1 else "."
        yield _Finding(f"growing_{measure}", f"growing {name}", text, ranks)


def _slow_ranks(report: Entry) -> Iterator[_Finding]:
    """Ranks that meet in collectives step at one rate, so there only the supervisor can tell which is slow."""
    if stragglers := straggling_ranks(report):
        ranks: Sequence[Entry] = sorted(stragglers, key=lambda each: -each["seconds"])
        text = f"The other ranks were kept waiting by {_names(ranks, report)}, "
        text += f"for {'the worst of them ' * (len(ranks) > 1)}at least {span(ranks[0]['seconds'])}."
        text += " That has ended." * all(each["ended"] for each in ranks)
    elif slow := trends.slow_ranks(report["health"]):
        ranks = [rank for rank, _ in slow]
        text = f"The step rate of {_names(ranks, report)} was {'as low as ' * (len(ranks) > 1)}"
        text += f"{slow[0][1]:.0%} of the usual one."
    else:
        return
    yield _Finding("slow_ranks", "a slow rank" if len(ranks) == 1 else f"{len(ranks)} slow ranks", text, ranks)


def _slowdown(report: Entry) -> Iterator[_Finding]:
    if rates := trends.slowdown(report["health"]):
        early, late = (f"{float(f'{rate:.3g}'):g}" for rate in rates)
        yield _Finding("slowdown", "a falling step rate", f"The step rate fell from {early} to {late} a second.")


def _open_warnings(warnings: Sequence[Entry]) -> Iterator[_Finding]:
    if texts := [each["message"] for each in warnings if each["kind"] not in _TOLD_OTHERWISE]:
        more = f"; and {len(texts) - _NAMED} more" * (len(texts) > _NAMED)
        yield _Finding("warnings", plural(len(texts), "open warning"), f"Now: {'; '.join(texts[:_NAMED])}{more}.")


def _names(ranks: Sequence[Entry], report: Entry) -> str:
    if len(ranks) <= _NAMED:
        return several(ranks, report["roles"])
    return f"all {len(ranks)} ranks" if len(ranks) == len(report["health"]) else f"{len(ranks)} ranks"


def _and(words: Iterable[str]) -> str:
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last


def _size(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
