"""What the previous release wrote, started or shipped still works with this code.

The old code comes from git. Both versions are used only through their command lines and files.
"""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from collections import defaultdict

import pytest

from harness import RANKWARDEN, ROOT, alive, descendants, orderly, require, role, wait_for

RELEASE = "e8682f2"

# The probe is loaded from the supervisor's own code, so its path shows which version started a process.
PROBE_PATH = "sys.modules['_rankwarden_probe.probe'].__file__"


class Release:
    def __init__(self, folder):
        self.folder = folder
        self.command = [sys.executable, folder / "cli.py"]
        #: For `Lab.start`: runs this release in place of the `rankwarden` that follows the prefix.
        self.prefix = ["sh", "-c", 'python=$1 cli=$2; shift 3; exec "$python" "$cli" "$@"', "sh", *self.command]


@pytest.fixture(scope="session")
def old(tmp_path_factory):
    require(shutil.which("git"), "git")
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True)
    require(archive.returncode == 0, f"commit {RELEASE} in the git history")
    folder = tmp_path_factory.mktemp("release").resolve()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder / "supervisor"], check=True)
    return Release(folder)


def output(lab, *argv, **options):
    done = lab.call(*argv, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_includes(new, old, where="the output"):
    """As `new == old`, except that `new` may have more keys at any depth."""
    assert type(new) is type(old), where
    if isinstance(old, dict):
        assert not old.keys() - new.keys(), where
        for key in old:
            assert_includes(new[key], old[key], f"{where}.{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_includes(*pair, f"{where}[{index}]")
    else:
        assert new == old, where


def start_job(lab, ending, **options):
    """A job with every kind of role. Its two trainers run `ending` once both have printed a line."""
    trainer = f"""
        print(f"rank {{RANK}} in attempt {{ATTEMPT}}", flush=True)
        signal.signal(signal.SIGUSR1, lambda *_: mark(f"usr1.{{RANK}}"))
        run = Path(os.environ["RANKWARDEN_RUN_DIR"]).name
        mark(f"{{run}}.{{ATTEMPT}}.{{RANK}}", {PROBE_PATH})
        await_mark(f"{{run}}.{{ATTEMPT}}.0", f"{{run}}.{{ATTEMPT}}.1")
        {ending}
    """
    helpers = [orderly(kind, kind=kind) for kind in ("sink", "rpc", "pool")]
    settings = {"name": "mine", "max_restarts": 1, "on_finish": "true"}
    return lab.up(*helpers, role("trainer", trainer, count=2), options=options, **settings)


def await_trainers(lab, job, code, attempt=0):
    """Also checks that they were started by the code in the folder `code`."""
    paths = lab.await_marks(*(f"{job.run_dir.name}.{attempt}.{rank}" for rank in range(2)))
    assert all(path.startswith(f"{code}/supervisor/") for path in paths)


ENDINGS = {
    "failed": "idle() if RANK == 0 else {}['bad batch']",
    "completed": "pass",
    "supervisor killed": "idle()",
    "guardian killed too": "idle()",
}


def test_the_old_release_loads_none_of_the_new_code(lab, old):
    done = lab.call(sys.executable, "-v", old.folder / "cli.py", "run", lab.script(f"print({PROBE_PATH})"))
    assert (done.returncode, done.stdout) == (0, f"{old.folder}/supervisor/inside/probe.py\n")
    assert f"{old.folder}/supervisor/runtime/supervisor.py" in done.stderr
    assert f"{ROOT}/supervisor" not in done.stderr


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_old_run_folder_is_read_and_then_reused(lab, old, ending):
    job = start_job(lab, ENDINGS[ending], prefix=old.prefix)
    await_trainers(lab, job, old.folder)
    if "killed" in ending:
        wait_for(lambda: output(lab, *old.command, "logs").count("in attempt 0") == 2, "the ranks' output")
        pids = [job.supervisor_pid, job.pid] if "guardian" in ending else [job.supervisor_pid]
        # Suspended first, so that neither can record the other's death.
        for signum, pid in itertools.product((signal.SIGSTOP, signal.SIGKILL), pids):
            os.kill(pid, signum)
    job.wait()
    wait_for(lambda: not descendants(), "every process to be gone")
    attempts = 2 if ending == "failed" else 1
    state = {"supervisor killed": "failed", "guardian killed too": "crashed"}.get(ending, ending)

    def in_both(*words):
        return output(lab, RANKWARDEN, *words), output(lab, *old.command, *words)

    for words in (["ls"], ["status", job.run_dir], ["report", job.run_dir]):
        new, before = map(json.loads, in_both(*words, "--json"))
        if ending == "supervisor killed" and words[0] != "report":
            # The old release showed no failure for this failed job.
            assert "supervisor was killed" in (new[0] if words == ["ls"] else new)["last_failure"]
            del (before[0] if words == ["ls"] else before)["last_failure"]
        assert_includes(new, before, words[0])
    new_lines, old_lines = (sorted(text.splitlines()) for text in in_both("logs"))
    assert new_lines == old_lines
    assert sum("in attempt" in line for line in new_lines) == 2 * attempts
    job_id = job.events("job_started")[0]["id"]
    assert output(lab, RANKWARDEN, "ls").splitlines()[1].split()[:3] == [job_id, "mine", state]
    for report in (output(lab, RANKWARDEN, "report"), output(lab, RANKWARDEN, "report", "--html", "-")):
        assert job_id in report
        assert ("bad batch" in report) == (ending == "failed")

    kept = {path.name: path.read_bytes() for path in job.run_dir.glob("[!.]*.json*")}
    assert sorted(kept) == ["events.jsonl", *["result.json"] * (state != "crashed")]
    assert lab.run("--no-python", "true", run_dir=job.run_dir).status == 0
    (previous,) = (job.run_dir / "previous").iterdir()
    assert {name: (previous / name).read_bytes() for name in kept} == kept
    assert sorted(output(lab, RANKWARDEN, "logs", job_id).splitlines()) == old_lines


def test_a_running_old_job_is_shown_steered_and_stopped(lab, old):
    job = start_job(lab, "idle()", prefix=old.prefix)
    await_trainers(lab, job, old.folder)
    job.await_event("group_ready")

    status = json.loads(output(lab, RANKWARDEN, "status", "--json"))
    assert (status["live"], status["state"], status["supervisor_pid"]) == (True, "running", job.supervisor_pid)
    assert [each["role"] for each in status["processes"]] == ["sink", "rpc", "pool", "trainer", "trainer"]
    assert all(each["memory_bytes"] > 0 for each in status["processes"])
    shown = output(lab, RANKWARDEN, "status")
    assert all(str(each["pid"]) in shown for each in status["processes"])
    stacks = output(lab, RANKWARDEN, "stacks", "--no-native")
    assert all(text in stacks for text in ("trainer.py", "sink.py", "idle"))
    wait_for(lambda: "rank 1 in attempt 0" in output(lab, RANKWARDEN, "logs", "--role=trainer", "--rank=1"), "logs")

    output(lab, RANKWARDEN, "restart")
    await_trainers(lab, job, old.folder, attempt=1)
    output(lab, RANKWARDEN, "signal", "mine", "USR1")
    lab.await_marks("usr1.0", "usr1.1")
    output(lab, RANKWARDEN, "stop")
    assert not alive(job.pid)
    assert (job.wait().status, job.result["outcome"], job.result["attempts"]) == (143, "stopped", 2)
    assert lab.notes[-3:] == ["stop pool", "stop rpc", "stop sink"]


def test_the_old_job_files_pass_check(lab, old):
    job_files = [*old.folder.glob("configs/*.toml"), old.folder / "tests/fixtures/v1/job.toml"]
    assert len(job_files) == 11
    for job_file in job_files:
        output(lab, RANKWARDEN, "check", job_file)


def test_an_old_job_file_runs_to_the_result_that_it_had(lab, old):
    fixture = old.folder / "tests/fixtures/v1"
    job = lab.run(fixture / "job.toml", command="up")

    def essentials(result):
        culprit = [result["culprit"][key] for key in ("role", "rank", "cause", "message")]
        return result["outcome"], result["exit_code"], result["attempts"], culprit

    assert essentials(job.result) == essentials(json.loads((fixture / "result.json").read_text()))
    assert job.status == 3


def test_the_old_batch_script_still_requeues_at_the_warning(lab, old, boot_slurm):
    script, slurm = lab.script("if 'SLURM_RESTART_COUNT' not in os.environ: mark('up'); idle()"), boot_slurm(1)
    job = slurm.submit(old.folder / "slurm/rankwarden.sbatch", "run", script)
    lab.await_marks("up")
    slurm(f"scancel --batch --signal=USR1 {job}")
    assert slurm.await_end(job) == ("COMPLETED", "0:0")
    assert slurm.field(job, "Restarts") == "1"


def copy_code(source, target):
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source / "supervisor", target / "supervisor")
    shutil.copy(source / "cli.py", target)


@pytest.mark.parametrize("installed_as", ["checkout", "package"])
def test_a_unit_printed_by_the_old_release_runs_the_new_code(lab, old, systemd, installed_as):
    job_file = lab.job_file(orderly("sink", kind="sink"), orderly("rank", f"mark('probe', {PROBE_PATH})"))
    install = lab / "install"
    copy_code(old.folder, install)
    if installed_as == "checkout":
        unit = output(lab, sys.executable, install / "cli.py", "systemd-unit", job_file)
        copy_code(ROOT, install)
    else:
        # The old package hides the installed one for this command only.
        (install / "supervisor").rename(install / "rankwarden")
        printed = lab.rankwarden("systemd-unit", job_file, env={"PYTHONPATH": str(install), "PYTHONVERBOSE": "1"})
        assert f"{install}/rankwarden/hosts/systemd_unit.py" in printed.stderr
        unit, install = printed.stdout, ROOT
    lab.file("job.service", unit)
    systemd("cp job.service /run/systemd/system && systemctl daemon-reload && systemctl start job")
    assert lab.await_marks("probe")[0].startswith(f"{install}/supervisor/")
    systemd("systemctl stop job")
    assert lab.notes == ["start sink", "start rank", "stop rank", "stop sink"]
    assert (systemd.show("Result"), systemd.show("ActiveState")) == ("success", "inactive")


def test_the_old_unit_template_runs_the_new_code(lab, old, systemd):
    rank = role("rank", f"note({PROBE_PATH}); await_mark('go'); sys.exit(42)", cwd=str(lab.folder))
    lab.file("etc/rankwarden/mine.env", f"PATH={lab.env['PATH']}\nXDG_STATE_HOME={lab.env['XDG_STATE_HOME']}\n")
    shutil.copy(lab.job_file(rank, fatal_exit_codes=42), lab / "etc/rankwarden/mine.toml")
    # The sandbox has its own mounts, so this /etc/rankwarden exists nowhere else.
    systemd("mount -t overlay -o lowerdir=$PWD/etc:/etc overlay /etc")
    systemd(f"cp {old.folder}/systemd/rankwarden@.service /run/systemd/system && systemctl daemon-reload")
    systemd("systemctl start rankwarden@mine")
    (lab / "go").touch()
    wait_for(lambda: systemd.show("SubState", "rankwarden@mine") in ("failed", "auto-restart"), "the job's end")
    assert [systemd.show(name, "rankwarden@mine") for name in ("SubState", "ExecMainStatus")] == ["failed", "78"]
    assert [path.startswith(f"{ROOT}/supervisor/") for path in lab.notes] == [True]


@pytest.mark.parametrize("old_node", [0, 1], ids=["old leader", "new leader"])
def test_an_old_node_and_a_new_node_run_one_job(lab, old, nodes, old_node):
    """Each node fails once, so each version both sends and receives the evidence."""
    script = lab.script(f"""
        mark(f"up{{ATTEMPT}}.{{RANK}}", {PROBE_PATH})
        await_mark(*(f"up{{ATTEMPT}}.{{rank}}" for rank in range(4)))
        if RANK == 2 * ATTEMPT + 1:
            raise ValueError(f"bad batch {{ATTEMPT}}")
        await_mark("done")
    """)
    jobs = []
    for node in range(2):
        prefix = old.prefix if node == old_node else ()
        jobs.append(nodes.start(node, "--nproc-per-node=2", "--max-restarts=2", script, nnodes=2, prefix=prefix))
        # The first node to join leads.
        jobs[0].await_event("nodes_awaited")
    probes = lab.await_marks(*(f"up2.{rank}" for rank in range(4)))
    assert [path.startswith(f"{old.folder}/") for path in probes] == [rank // 2 == old_node for rank in range(4)]
    for job in jobs:
        # Each node asks the other for its part of these.
        status = json.loads(output(lab, RANKWARDEN, "status", "--json", job.run_dir))
        assert sorted(each["rank"] for each in status["processes"]) == [0, 1, 2, 3]
        wait_for(lambda job=job: "ranks 0-3" in output(lab, RANKWARDEN, "stacks", "--no-native", job.run_dir), "stacks")
    (lab / "done").touch()
    results = [job.wait().result for job in jobs]
    assert_includes(results[1 - old_node]["history"], results[old_node]["history"])
    for job, result in zip(jobs, results, strict=True):
        assert (job.status, result["outcome"], result["attempts"]) == (0, "completed", 3)
        culprits = [[each["culprit"][key] for key in ("rank", "node", "message")] for each in result["history"]]
        assert culprits == [[1, 0, "ValueError: bad batch 0"], [3, 1, "ValueError: bad batch 1"]]


def fields(value, path=""):
    """Each path into the value, with the type found there. The items of a list share one path."""
    yield f"{path}: {type(value).__name__}"
    if isinstance(value, dict):
        for key, item in value.items():
            yield from fields(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from fields(item, f"{path}[]")


#: The journal may gain keys. List each one here, so that none is added by accident.
ADDED_FIELDS = {f"{event}.verdict.warm_start_differed: bool" for event in ("attempt_failed", "job_finished")}
ADDED_FIELDS |= {"job_finished.fatal_status: NoneType"}
ADDED_FIELDS |= {"failure_noticed.will_restart: bool", "job_finished.step: int", "attempt_started.warnings: list"}
ADDED_FIELDS |= {f"{event}.end_is_recorded: bool" for event in ("group_still", "group_hung")}


def test_journal_entries_keep_their_keys_types_and_levels(lab, old):
    def shapes_by_event(code, **options):
        job = start_job(lab, ENDINGS["failed"], **options).wait()
        await_trainers(lab, job, code, attempt=1)
        shapes = defaultdict(set)
        for entry in job.events():
            shapes[entry["event"]].add((entry["level"], *sorted(set(fields(entry, entry["event"])) - ADDED_FIELDS)))
        return shapes

    before, now = shapes_by_event(old.folder, prefix=old.prefix), shapes_by_event(ROOT)
    shared = before.keys() & now.keys()
    assert shared >= {"job_started", "process_started", "process_exited", "attempt_failed", "job_finished"}
    for event in sorted(shared):
        assert now[event] == before[event]
