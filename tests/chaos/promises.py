"""What must hold after a chaos run, judged from the workers' own notes and the files that the job left."""

import math
from collections import Counter

from rankwarden.report.journal_reader import read_journal
from rankwarden.report.latest_state import latest_state
from rankwarden.report.record import JobRecord
from scenario import FAILURES, FATAL, STOPS


def check(trial):
    subject, done = trial.subject, set(trial.done)
    for each in (subject, trial.sequel):
        for node, job in each.jobs.items():
            bugs = [error["traceback"] for error in each.events(node, "internal_error")]
            assert not bugs and "internal error" not in job.stderr, "\n".join(["a bug was hit", *bugs])
    may_be_short = trial.strains.ended_on_full_disk or done & set(FATAL)
    if not subject.ledger("start") and not all(subject.events(node, "job_started") for node in subject.jobs):
        # A signal killed a node while Python was still starting.
        assert any(fault.startswith(("SIG", "kill the")) for fault in done)
        return
    check_order(subject, done)
    check_state(subject, done)
    if done >= set(FATAL):
        return  # With guardian and supervisor both killed, there may be no result.
    check_results(subject, trial.done)
    if not may_be_short:
        check_journals(subject)
        check_logs(subject, trial.flooded)
    if trial.sequel.jobs:
        check_sequel(trial.sequel)


def is_broken(done):
    return bool(set(done) & {*FATAL, "lose the store"})


def check_order(subject, done):
    assert not subject.ledger("overlap"), "two attempts overlapped"
    for entry in subject.ledger("stopping") if not done & set(FATAL) else ():
        # Without a store, a node can keep the order only among its own processes.
        too_late = [each for each in entry["before"] if each[1] == entry["node"] or not is_broken(done)]
        assert not too_late, f"the order was broken: {entry}"


def check_state(subject, done):
    resumes, scenario = subject.ledger("resumed"), subject.scenario
    assert all(each["is_right"] for each in resumes), f"a rank resumed with other bits: {resumes}"
    steps = {each["attempt"]: each["step"] for each in resumes}
    assert all(each["step"] == steps[each["attempt"]] for each in resumes), f"the ranks' steps differ: {resumes}"
    # Short of descriptors or of a store, or on a full disk, it may go on without state and be unable to say so.
    has_a_reason = is_broken(done) or done & {"few descriptors", "full disk"}
    if has_a_reason or any(subject.events(node, "state_refused", "state_not_kept") for node in subject.jobs):
        return
    ranks = scenario.nodes * scenario.roles[0][2]
    # No copy is begun once a rank has failed, so only the commits before that count.
    commits, limits = enumerate(subject.ledger("committed")), subject.commits_before_failure
    sound = [each for place, each in commits if place < limits.get(each["attempt"], math.inf)]
    for attempt, step in steps.items():
        before = [each for each in sound if each["attempt"] < attempt]
        first_copies = Counter(each["attempt"] for each in before if each["step"] == scenario.state["state_interval"])
        assert step or ranks not in first_copies.values(), f"attempt {attempt} has lost the kept state"


def check_results(subject, faults):
    scenario, jobs, done, broken = subject.scenario, subject.jobs.values(), set(faults), is_broken(faults)
    results = [job.result for job in jobs]
    failures = sum(fault in FAILURES for fault in faults)
    allowed = {"stopped"} if done & set(STOPS) else set() if broken else {"completed"}
    allowed |= {"failed"} if broken or failures > scenario.max_restarts else set()
    allowed |= {"stopped"} if "kill the guardian" in done else set()
    ran = any(result["attempts"] for result in results)
    if scenario.store and done & set(STOPS) and not ran:
        # A node that is stopped before the job starts leaves alone, and the others time out waiting for it.
        allowed.add("failed")
    for job, result in zip(jobs, results, strict=True):
        assert result["outcome"] in allowed, f"{result['outcome']} is not among {allowed}"
        assert job.status in (result["exit_code"], 128 - result["exit_code"]) or done & set(FATAL)
        assert result["attempts"] <= 1 + min(failures + broken, scenario.max_restarts) + faults.count("restart command")
        for failure in result["history"] if not (broken or "SIGTERM to all" in done) else ():
            assert failure["culprit"]["pid"] in subject.hit, f"an innocent was blamed: {failure['culprit']}"
    if ran and not broken:
        assert len({(result["outcome"], result["exit_code"]) for result in results}) == 1, "the nodes disagree"


def check_journals(subject):
    for node, job in subject.jobs.items():
        events = [entry["event"] for entry in job.events()]
        assert events[0] == "job_started" and "job_finished" in events, f"the journal is not whole: {events}"
        started = {each["pid"] for each in subject.ledger("start") if each["node"] == str(node)}
        assert started <= {each["pid"] for each in job.events("process_started")}, "the journal lacks a process"
        journal = job.run_dir / "events.jsonl"
        assert latest_state(journal).status() == JobRecord.of(read_journal(journal)).status(), "status is wrong"


def check_logs(subject, flooded):
    if len(flooded) > 1:
        return  # That may be more than is kept in memory for a disk.
    logs = [path.read_bytes() for path in subject.run_dir.rglob("stdout.log")]
    # A flood rotates lines out of a log, and a sink shares its log with the one that it replaces.
    rotated = {(each["kind"], each["node"]) for each in flooded}
    for worker in subject.ledger("start"):
        said = subject.folder / f"said.{worker['pid']}"
        if said.exists() and (worker["kind"], worker["node"]) not in rotated:
            assert any(said.read_bytes() in log for log in logs), f"the log of {worker} is not whole"


def check_sequel(sequel):
    ranks = sum(count for _, kind, count, _ in sequel.scenario.roles if kind == "rank")
    for node, job in sequel.jobs.items():
        ran = [each for each in sequel.ledger("start") if (each["kind"], each["node"]) == ("rank", str(node))]
        seen = (job.status, job.result["outcome"], job.result["attempts"], len(ran))
        assert seen == (0, "completed", 1, ranks), f"the second job did not run on node {node}: {seen}"
