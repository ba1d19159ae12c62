"""Imports that are learnt from a run, and what happens when a later run differs."""

import os
import signal
import textwrap

import pytest

from harness import role

SETS_LEVEL = """
    import os
    open("ran", "a", buffering=1).write("top\\n")
    if os.path.exists("switch") and os.environ["RANK"] == "0":
        os.environ["LEVEL"] = "switched"
    import timm
    print(os.environ["RANK"], timm.LEVEL, os.environ["TORCHELASTIC_RESTART_COUNT"])
"""


@pytest.fixture
def built_on_another(library):
    """A library that imports another. It cannot just be imported again, since it may have changed that one."""
    library("", "einops")
    library("import os, einops; LEVEL = os.environ.get('LEVEL')", "timm")


@pytest.mark.parametrize("flags", [[], ["--fatal-exit-codes=75", "--start=warm"]])
def test_after_a_mismatch_the_attempt_starts_again_for_free_and_it_is_remembered(lab, built_on_another, flags):
    script = lab.file("job.py", SETS_LEVEL)
    assert lab.run(*flags, script).stdout == "0 None 0\n"
    (lab / "switch").touch()
    second, third = lab.run(*flags, script), lab.run(*flags, script)
    assert (second.status, second.stdout, second.starts) == (0, "0 switched 0\n", ["warm", "cold"])
    assert (second.result["attempts"], second.result["history"]) == (1, [])
    assert "it reads LEVEL" in second.stderr and "the top of the script runs twice" in second.stderr
    assert (third.stdout, len(third.starts), (lab / "ran").read_text()) == ("0 switched 0\n", 1, "top\n" * 4)


@pytest.mark.parametrize("change", ["the script", "a module", "a settings file", "a variable", "an argument"])
def test_what_was_learnt_is_dropped_when_the_users_side_changes(lab, built_on_another, change):
    script = lab.file("job.py", "import mine\n" + textwrap.dedent(SETS_LEVEL))
    files = {"the script": script, "a module": lab.file("mine.py", "X = 1"), "a settings file": lab.file("a.yaml", "")}
    lab.run(script, "a.yaml")
    (lab / "switch").touch()
    if change in files:
        with open(files[change], "a") as file:
            file.write("# edited")
    job = lab.run(script, "a.yaml", *["more"] * (change == "an argument"), env={"MORE": "1"} if "var" in change else {})
    assert (job.stdout, job.starts) == ("0 switched 0\n", ["cold"])


def test_a_library_that_is_upgraded_between_attempts_is_loaded_anew(lab, library):
    library("VERSION = 1", "timm")
    script = lab.file(
        "job.py",
        """
        import timm
        import os, sys, time
        print(timm.VERSION)
        open("up", "w").close()
        while not os.path.exists("go"):
            time.sleep(0.01)
        sys.exit(timm.VERSION == 1)
        """,
    )
    job = lab.start("--max-restarts=1", script)
    lab.await_marks("up")
    library("VERSION = 22", "timm")
    (lab / "go").touch()
    assert (job.wait().status, job.stdout, job.starts) == (0, "1\n22\n", ["warm"] * 2)


def test_a_damaged_cache_costs_only_time(lab, built_on_another):
    script = lab.file("job.py", SETS_LEVEL)
    for damage in (lambda data: data[: len(data) // 2], lambda data: b"{0", lambda data: os.urandom(99)):
        lab.run(script), lab.run(script)
        for path in (lab / "cache").glob("rankwarden/imports/*/*"):
            path.write_bytes(damage(path.read_bytes()))
        assert lab.run(script).stdout == "0 None 0\n"


def test_a_role_whose_failure_restarts_nothing_gets_no_hidden_layers(lab, built_on_another):
    lab.file("side.py", SETS_LEVEL)
    roles = [role("rank", "", command="python side.py", on_failure="restart-self")]
    lab.up(*roles).wait()
    (lab / "switch").touch()
    job = lab.up(*roles).wait()
    assert (job.status, job.events("warm_start_differs"), (lab / "ran").read_text()) == (0, [], "top\n" * 2)


def test_a_module_that_a_library_makes_itself_does_not_come_with_the_next_one_that_it_imports(lab, library):
    """Cython's extensions do that."""
    library("import sys; sys.modules['made_up'] = type(sys)('made_up'); import colorsys")
    script = lab.script(
        "import colorsys; note('made_up' in sys.modules); import library; note('made_up' in sys.modules)"
    )
    assert (lab.run("--start=warm", "--preload=library", script).starts, lab.notes) == (["warm"], ["False", "True"])


def test_an_import_that_a_function_makes_early_once_and_late_the_next_time_costs_no_attempt(lab, library):
    library("", "timm")
    library("import os, timm; LEVEL = os.environ.get('LEVEL')", "pandas")
    script = """
        import timm
        import os
        def level():
            import pandas
            return pandas.LEVEL
        if not os.path.exists("prepared"):
            open("prepared", "w").write(str(level()))
        print("hours of training")
        os.environ["LEVEL"] = "late"
        print(level())
    """
    runs = [lab.run(path).stdout for path in [lab.file("job.py", script)] * 2]
    assert runs == ["hours of training\nNone\n", "hours of training\nlate\n"]


PUTS_OFF_AN_IMPORT = """
    import einops, timm
    import atexit, multiprocessing, os, signal, sys, time, rankwarden
    def save(*_):
        import timm.io
        print("saved", flush=True)
    if not os.path.exists("watched"):
        open("watched", "w").close()
        save()
        sys.exit()
    print("trained", flush=True)
    {}
"""

CERTAIN, DOUBTFUL = "os.environ['LEVEL'] = 'late'; ", "sys.setrecursionlimit(2000); "

AWAITS_A_STOP = "signal.signal(15, lambda *_: (save(), sys.exit())); rankwarden.heartbeat(); time.sleep(999)"


@pytest.mark.parametrize(
    ("rest", "event", "runs"),
    [
        (CERTAIN + AWAITS_A_STOP, "warm_start_doubted", 1),
        (CERTAIN + "atexit.register(save)", "warm_start_doubted", 1),
        (DOUBTFUL + "rankwarden.heartbeat(); save()", "warm_start_doubted", 1),
        (CERTAIN + "rankwarden.heartbeat(); save()", "warm_start_differs", 2),
        ("child = multiprocessing.get_context('fork').Process(target=save); child.start(); child.join()", None, 1),
    ],
    ids=["in a stop", "in an exit hook", "a doubt after a step", "a difference after a step", "in a worker"],
)
def test_a_late_check_loses_no_checkpoint_and_repeats_no_work_on_a_guess(lab, library, rest, event, runs):
    library("", "einops"), library("", "timm")
    lab.file(
        "site-packages/timm/io.py", "import einops, os, sys; os.getenv('LEVEL'), sys.getrecursionlimit(), sys.stdin"
    )
    script = lab.file("job.py", PUTS_OFF_AN_IMPORT.format(rest))
    lab.run(script)
    job = lab.start(script)
    if AWAITS_A_STOP in rest:
        job.await_event("group_progressed")
        job.signal(signal.SIGTERM)
    assert job.wait().stdout == "trained\n" * runs + "saved\n"
    assert [each["event"] for each in job.events("warm_start_doubted", "warm_start_differs")] == [event] * bool(event)


def test_what_a_short_job_has_seen_is_kept_though_the_template_was_still_learning(lab, library):
    library(
        "import os, time\nwhile os.path.exists('slow') and b'template' in open('/proc/self/cmdline', 'rb').read():\n"
        "    open('learning', 'w').close(); time.sleep(0.01)",
        "timm",
    )
    script = lab.script("import timm, rankwarden; rankwarden.heartbeat(); await_mark('learning')")
    (lab / "slow").touch()
    assert lab.run(script).starts == ["cold"]
    (lab / "slow").unlink()
    assert lab.run(script).starts == ["warm"]


def test_another_name_for_sys_modules_keeps_no_library_out(lab, library):
    """`triton.language.extra` has one, and every import changes that table."""
    library("from sys import modules", "timm")
    library("import sys, timm; HAS = 'x' in sys.modules", "pandas")
    lab.file("mine.py", "")
    script = lab.file("job.py", "import timm\nprint()\nimport mine, pandas")
    jobs = [lab.run("--preload=timm", script) for _ in range(2)]
    assert [job.events("not_preloaded") for job in jobs] == [[], []]
