"""Rules about the source that import-linter cannot check, and the paths that the manual gives."""

import re

from harness import ROOT

SOURCE = ROOT / "supervisor"
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()


def test_the_runtime_has_few_loose_files():
    assert len(list((SOURCE / "runtime").glob("*.py"))) <= 8


def test_only_these_files_of_the_runtime_send_signals():
    """Anything else posts an event, so that the core decides and its property tests see the signal."""
    sending = r"os\.kill(pg)?\(|descendants\.(send\w*|kill_trees|clear)\(|\.signal\((?!sig\w+[.\w]*,)"
    sending += r"|(processes|cgroup)\.(kill|terminate|forward)\("
    runtime = SOURCE / "runtime"
    senders = {str(path.relative_to(runtime)) for path in runtime.rglob("*.py") if re.search(sending, path.read_text())}
    carry_out_actions = {"units/manager.py", "processes/children.py"}
    signal_our_own = {"warm/template.py", "nodes/store_helper.py", "units/store_server.py"}
    signal_our_own |= {"supervisor.py", "guardian/detach.py", "processes/forks.py"}
    ask_for_stacks = {"probe/inspector.py", "processes/probe_client.py"}
    act_when_the_supervisor_cannot = {"guardian/guard.py", "notices/from_guardian.py"}
    outside_any_job = {"exec/keeper.py", "exec/outer.py"}
    allowed = carry_out_actions | signal_our_own | ask_for_stacks | act_when_the_supervisor_cannot | outside_any_job
    assert senders == allowed


def test_the_manual_names_files_that_exist():
    paths = re.findall(r"`((?:\w+/)+(?:\w+\.\w+)?)`", ARCHITECTURE)
    assert len(paths) > 30
    assert [path for path in paths if not ((SOURCE / path).exists() or (ROOT / path).exists())] == []


def test_the_walk_through_a_failure_names_functions_that_exist():
    steps = re.findall(r"^\| [0-9]+ \| `(.*?)` \| (.*?) \|", ARCHITECTURE, re.MULTILINE)
    assert 10 <= len({path for path, _ in steps}) <= 13
    for path, functions in steps:
        for function in re.findall(r"`(\w+)`", functions):
            assert f"def {function}(" in (SOURCE / path).read_text(), f"{path} has no {function}"
