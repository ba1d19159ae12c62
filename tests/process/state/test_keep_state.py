"""`keep_state` on one node. Most of these scripts keep only a dict, so they need no torch."""

import json
import os
import signal
import urllib.request

import psutil
import pytest

from harness import wait_for
from rankwarden.system import procfs
from rankwarden.system.ports import Port

EVERY_STEP = ("--state-interval=1", "--max-backoff=0")
COUNTING = """
    import random, rankwarden
    random.seed(RANK)
    totals = {{"sum": 0.0, "seen": []}}
    state = rankwarden.keep_state(step=int(os.environ.get("OWN_STEP", 0)) * ATTEMPT, totals=totals)
    note(f"{{RANK}} {{state.step}} {{state.restored}} {{len(totals['seen'])}}")
    for step in range(state.step, {steps}):
        {each_step}
        totals["sum"] += random.random()
        totals["seen"].append(step)
        state.commit()
    print(totals["sum"])
"""
CRASH_ONCE = "(step, ATTEMPT) == (5, 0) and 1 / 0"
PAUSE = "step == 5 and not (HERE / 'go').exists() and (mark(f'at{RANK}', os.getpid()), await_mark('go'))"


def counting(lab, each_step="pass", steps=10):
    return lab.script(COUNTING.format(each_step=each_step, steps=steps))


def test_it_resumes_and_every_surface_says_so(lab):
    script = counting(lab, "(step, ATTEMPT) == (7, 0) and 1 / 0")
    job = lab.run("--max-restarts=1", "--state-interval=3", script)
    assert (lab.notes, job.stdout) == (
        ["0 0 False 0", "0 6 True 6"],
        lab.call("python", script, env={"RANKWARDEN_ATTEMPT": "1"}).stdout,
    )
    assert job.result["kept_state"] == {"step": 6, "resumes": 1, "resumed_step": 6, "steps_lost": 1, "path": None}
    for text in (
        job.stderr.rpartition("completed")[2],
        lab.rankwarden("status").stdout,
        lab.rankwarden("report").stdout,
    ):
        assert "kept state: resumed from step 6; 1 step lost" in text
    report = json.loads(lab.rankwarden("report", "--json").stdout)
    assert [(each["resumed_step"], each["steps_lost"]) for each in report["attempts"]] == [(None, None), (6, 1)]


def test_status_and_metrics_show_the_step_of_a_running_job(lab):
    port = Port()
    job = lab.start(*EVERY_STEP, f"--metrics-port={port.number}", counting(lab, PAUSE))
    lab.await_marks("at0")
    assert "kept state: step 5 is in memory" in lab.rankwarden("status").stdout
    with urllib.request.urlopen(f"http://127.0.0.1:{port.number}/metrics") as answer:
        assert b"\nrankwarden_kept_step 5.0\n" in answer.read()
    assert "kept state: step 5 was in memory only" in job.signal(signal.SIGTERM).wait().stderr
    port.release()


@pytest.mark.parametrize("flags", [["--state-interval=off"], ["--no-probe", "--state-interval=1"]], ids=str)
def test_it_can_be_turned_off_and_needs_no_probe(lab, flags):
    assert lab.run("--max-restarts=1", *flags, counting(lab, CRASH_ONCE)).status == 0
    assert lab.notes[1] == ("0 5 True 5" if "--no-probe" in flags else "0 0 False 0")


@pytest.mark.parametrize(("own_step", "start"), [(4, "0 5 True 5"), (5, "0 5 False 0"), (8, "0 8 False 0")])
def test_the_scripts_own_checkpoint_wins_unless_it_is_older(lab, own_step, start):
    job = lab.run(*EVERY_STEP, "--max-restarts=1", counting(lab, CRASH_ONCE), env={"OWN_STEP": str(own_step)})
    assert (job.status, lab.notes[1], "warning" in job.stderr) == (0, start, False)


def test_ranks_that_drift_apart_never_wait_and_still_resume_from_one_step(lab):
    drift = (
        "(RANK, step, ATTEMPT) == (1, 1, 0) and (await_mark('ahead'), 1 / 0); (RANK, step) == (0, 9) and mark('ahead')"
    )
    assert lab.run(*EVERY_STEP, "--nproc-per-node=2", "--max-restarts=1", counting(lab, drift)).status == 0
    assert sorted(lab.notes[2:]) == ["0 1 True 1", "1 1 True 1"]


def test_a_planned_restart_loses_no_step_however_long_the_interval(lab):
    job = lab.start("--state-interval=1000", counting(lab, PAUSE))
    lab.await_marks("at0")
    assert lab.rankwarden("restart").returncode == 0
    job.await_event("process_signalled")
    (lab / "go").touch()
    assert (job.wait().status, lab.notes[1], job.result["kept_state"]["steps_lost"]) == (0, "0 6 True 6", 0)


def test_auto_spaces_the_copies_out_when_they_are_dear(lab):
    script = lab.script("""
        import rankwarden
        class Slow:
            def state_dict(self):
                note(state.step)
                time.sleep(0.02)
            def load_state_dict(self, _):
                pass
        state = rankwarden.keep_state(slow=Slow())
        for _ in range(2000):
            time.sleep(0.001)
            state.commit()
    """)
    assert lab.run(script).status == 0
    assert lab.notes[0] == "1" and len(lab.notes) < 20


@pytest.mark.parametrize(("restarts", "attempts"), [(9, 4), (2, 3)])
def test_state_that_brings_the_same_failure_again_is_given_up_in_time(lab, restarts, attempts):
    script = counting(lab, "step == 5 and (state.restored or ATTEMPT == 0) and 1 / 0")
    job = lab.run(*EVERY_STEP, f"--max-restarts={restarts}", "--state-dir=kept", script)
    assert (job.status, job.result["attempts"], lab.notes[-1]) == (0, attempts, "0 0 False 0")
    assert "failed in the same way" in job.stderr
    assert [each.name.startswith("given-up-step-5-") for each in (lab / "kept").iterdir()] == [True]


def test_state_that_kills_the_rank_that_loads_it_is_given_up_in_time(lab):
    script = lab.script("""
        import rankwarden
        deadly = type("Deadly", (), {"state_dict": lambda _: 0, "load_state_dict": lambda *_: os._exit(9)})()
        rankwarden.keep_state(deadly=deadly).commit()
        sys.exit(ATTEMPT == 0)
    """)
    job = lab.run(*EVERY_STEP, "--max-restarts=3", script)
    assert (job.status, "failed in the same way" in job.stderr) == (0, True)


def test_the_same_failure_at_later_and_later_steps_keeps_it(lab):
    job = lab.run(*EVERY_STEP, "--max-restarts=5", counting(lab, "step == ATTEMPT + 1 < 6 and 1 / 0"))
    assert (job.status, job.result["kept_state"]["resumes"]) == (0, 5)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("state = rankwarden.keep_state(things={'lock': object()})", "things.lock is a object"),
        ("rankwarden.keep_state(a={}).commit(); state = rankwarden.keep_state(a={})", "a second time"),
        ("state = rankwarden.keep_state(a={}); os.closerange(3, 4000)", "has closed a descriptor"),
    ],
    ids=["only pickle could", "two calls", "closed descriptors"],
)
def test_what_cannot_be_kept_is_said_once_and_the_script_goes_on(lab, body, reason):
    script = lab.script(f"""
        import rankwarden
        {body}
        note(state.restored)
        for _ in range(3):
            state.commit()
        sys.exit(ATTEMPT == 0)
    """)
    job = lab.run(*EVERY_STEP, "--max-restarts=1", script)
    assert (job.status, lab.notes, job.stderr.count(reason)) == (0, ["False"] * 2, 1)


def test_an_object_that_can_load_no_state_at_all_is_refused_and_the_script_goes_on(lab):
    script = lab.script("""
        import rankwarden
        broken = type("Broken", (), {"state_dict": lambda _: {}, "load_state_dict": lambda _, state: state["a"]})()
        rankwarden.keep_state(broken=broken).commit()
        sys.exit(ATTEMPT == 0)
    """)
    job = lab.run(*EVERY_STEP, "--max-restarts=1", script)
    assert (job.status, "broken cannot load it" in job.stderr) == (0, True)


def test_a_rank_that_does_not_take_part_is_named(lab):
    script = lab.script("""
        import rankwarden
        if RANK == 0:
            state = rankwarden.keep_state(a={})
            state.commit(); state.commit()
    """)
    assert "rank 1 has not called keep_state" in lab.run(*EVERY_STEP, "--nproc-per-node=2", script).stderr


def test_keep_state_with_no_trainer_says_so(lab):
    job = lab.run("--keep-state", lab.script("import rankwarden; rankwarden.heartbeat()"))
    assert "--keep-state has found no Trainer" in job.stderr


def test_an_object_that_cannot_be_restored_in_place_is_an_error_with_or_without_a_supervisor(lab):
    script = lab.script("import rankwarden; rankwarden.keep_state(epoch=3)")
    for text in (lab.run(script).stderr, lab.call("python", script).stderr):
        assert "TypeError: keep_state cannot restore epoch, which is a int" in text


def test_a_stop_writes_the_state_and_the_next_life_resumes_from_it(lab):
    flags = *EVERY_STEP, "--nproc-per-node=2", "--state-dir=kept", counting(lab, PAUSE)
    job = lab.start(*flags)
    lab.await_marks("at0", "at1")
    wait_for(lambda: "kept state: step" in lab.rankwarden("status").stdout)
    step = job.signal(signal.SIGTERM).wait().result["kept_state"]["step"]
    (folder,) = (lab / "kept").iterdir()
    assert job.result["kept_state"]["path"] == str(folder) and str(folder) in job.stderr
    assert sorted(os.listdir(folder)) == ["rank-0-of-2.safetensors", "rank-1-of-2.safetensors"]
    (lab / "go").touch()
    again = lab.run(*flags)
    assert sorted(lab.notes[2:]) == [f"{rank} {step} True {step}" for rank in range(2)]
    assert (again.status, os.listdir(lab / "kept")) == (0, [])
    assert sorted(again.stdout.split()) == sorted(lab.run(*flags).stdout.split())


def test_each_life_replaces_the_last_ones_files(lab):
    flags = *EVERY_STEP, "--state-dir=kept", counting(lab, "step == int(os.environ['AT']) and 1 / 0")
    for step in (3, 6):
        assert lab.run(*flags, env={"AT": str(step)}).result["kept_state"]["step"] == step
    assert [each.name.split("-")[1] for each in (lab / "kept").iterdir()] == ["6"]


def test_ranks_that_ignore_a_stop_have_their_state_written_before_the_grace_is_over(lab):
    job = lab.start(
        *EVERY_STEP, "--state-dir=kept", "--grace=6", counting(lab, f"signal.signal(15, signal.SIG_IGN); {PAUSE}")
    )
    (pid,) = lab.await_marks("at0")
    job.signal(signal.SIGTERM)
    wait_for(lambda: list(lab.folder.glob("kept/step-5-*/rank-0-of-1.safetensors")))
    assert psutil.pid_exists(int(pid))
    (lab / "go").touch()
    assert job.wait().result["kept_state"]["step"] == 10


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("harm", "ranks", "reason"),
    [
        (flip_a_bit, 2, "is damaged"),
        (lambda path: os.truncate(path, 100), 2, "is damaged"),
        (lambda path: path.write_bytes(b""), 2, "is damaged"),
        (lambda path: path.write_bytes(path.with_name("rank-0-of-2.safetensors").read_bytes()), 2, "that of rank 0"),
        (os.remove, 2, "some rank's part of it is missing"),
        (bool, 3, "it is that of 2 ranks, and there are 3 now"),
    ],
    ids=["a bit", "cut short", "empty", "another rank's", "missing", "world size"],
)
def test_state_on_disk_that_cannot_be_used_is_refused_by_all_and_left_there(lab, harm, ranks, reason):
    fail = "step == 1 and 'FAIL' in os.environ and (mark(f'at{RANK}'), await_mark('at0', 'at1'), 1 / 0)"
    flags = *EVERY_STEP, "--state-dir=kept", counting(lab, fail)
    lab.run("--nproc-per-node=2", *flags, env={"FAIL": "1"})
    (file,) = lab.folder.glob("kept/*/rank-1-*")
    harm(file)
    job = lab.run(f"--nproc-per-node={ranks}", *flags)
    assert (job.status, sorted(lab.notes[2:])) == (0, [f"{rank} 0 False 0" for rank in range(ranks)])
    assert job.stderr.count(reason) == 1
    assert file.with_name("rank-0-of-2.safetensors").exists()


def test_a_job_that_can_keep_nothing_leaves_anothers_state_on_disk(lab):
    lab.run(*EVERY_STEP, "--state-dir=kept", counting(lab, CRASH_ONCE))
    script = lab.script(
        "import rankwarden; endless = []; endless.append(endless); rankwarden.keep_state(a={0: endless})"
    )
    assert (lab.run("--state-dir=kept", script).status, len(list(lab.folder.glob("kept/step-5-*/*")))) == (0, 1)


def test_a_folder_that_cannot_be_written_to_is_refused_at_the_start(lab):
    job = lab.run("--state-dir", lab.file("a file", "") + "/kept", counting(lab))
    assert (job.status, lab.notes, "--state-dir: cannot write to" in job.stderr) == (2, [], True)


def test_nothing_is_held_once_keeping_has_been_turned_off(lab):
    def slots():
        pid = job.supervisor_pid
        return [each for each in os.listdir(f"/proc/{pid}/fd") if "rankwarden-state" in procfs.link(pid, f"fd/{each}")]

    job = lab.start(
        *EVERY_STEP, counting(lab, f"{PAUSE}; step == 6 and totals.update(a=object()); step == 8 and idle()")
    )
    lab.await_marks("at0")
    assert len(slots()) == 2
    (lab / "go").touch()
    wait_for(lambda: not slots())
    job.signal(signal.SIGTERM).wait()
