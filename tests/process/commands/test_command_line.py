"""What the command line accepts, and its errors for what it rejects."""

import json
import re
import shutil
import sys

import pytest

from harness import RANKWARDEN, ROOT


def test_everything_after_the_script_is_the_scripts(lab):
    arguments = ["--log", "--r=16", "--help", "", "-m", "--nproc_per_node", "9", "--", "é\udcff"]
    job = lab.run(lab.script("print(json.dumps(sys.argv[1:]))"), *arguments)
    assert json.loads(job.stdout) == arguments


def test_the_value_of_a_flag_is_never_taken_for_a_flag(lab):
    job = lab.run("--role", "--nproc_per", "--no-python", "printenv", "ROLE_NAME")
    assert job.stdout == "--nproc_per\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--rdzv", "x"], "could mean --rdzv-backend or"),
        (["--gra", "3"], "No such option"),
        (["--nproc-per-node", "0"], "--nproc-per-node: expected a number from 1"),
        (["--nproc-per-node", "gpu"], "no 'gpu' device is visible"),
        (["--grace", "soon"], "--grace: expected a duration"),
        (["--grace=1", "--shutdown-timeout=2"], "disagree"),
        (["--max-restarts", "-1"], "--max-restarts: expected a whole number"),
        (["--tee", "4"], "--tee: expected 0 (none)"),
        (["-m", "--no-python"], "exclude each other"),
        (["--logs-specs", "custom"], "does not load torchrun plug-ins"),
        (["--rdzv-backend", "zookeeper"], "does not load torchrun plug-ins"),
        (["--rdzv-endpoint", "localhost"], "needs a port"),
        (["--framework", "troch"], "Did you mean 'torch'?"),
        (["--nproc-per-node=2", "--virtual-local-rank"], "has no GPU for rank 1"),
    ],
)
def test_bad_flags_exit_2_and_start_nothing(lab, words, message):
    job = lab.run(*words, lab.script("mark('ran')"), env={"CUDA_VISIBLE_DEVICES": ""})
    assert job.status == 2
    assert message in job.stderr
    assert "Traceback" not in job.stderr
    assert not (lab / "ran").exists()
    assert not job.run_dir.exists()


def test_a_bad_variable_is_named(lab):
    job = lab.run("x.py", env={"PET_MAX_RESTARTS": "many"})
    assert job.status == 2
    assert "PET_MAX_RESTARTS: expected" in job.stderr


@pytest.mark.parametrize(
    "flag",
    ["--monitor-interval=5", "--start-method=fork", "--rdzv-conf=a=1", "--numa-binding=node", "--master-addr=h"],
)
def test_a_flag_that_cannot_apply_says_so(lab, flag):
    job = lab.run(flag, "--no-python", "true", env={"CUDA_VISIBLE_DEVICES": ""})
    assert job.status == 0
    assert f"{flag.partition('=')[0]} has no effect" in job.stderr


def test_cpu_counts_follow_the_affinity_mask(lab):
    for count in ("cpu", "AUTO"):
        words = ["--nproc-per-node", count, "--no-python", "printenv", "WORLD_SIZE"]
        job = lab.run(*words, prefix=["taskset", "1"], env={"CUDA_VISIBLE_DEVICES": ""})
        assert job.stdout == "1\n"


def test_run_path_uses_our_own_python(lab):
    job = lab.run("--run-path", lab.script("print(sys.prefix, __name__)"), env={"PYTHON_EXEC": "false"})
    assert job.stdout == f"{sys.prefix} __main__\n"


def test_a_script_can_use_torchs_file_timer(lab):
    script = lab.script("open(os.environ['TORCHELASTIC_TIMER_FILE'], 'w').write('a request')")
    assert lab.run(script, env={"TORCHELASTIC_ENABLE_FILE_TIMER": "1"}).status == 0


def test_help_and_the_entry_point_of_a_checkout(lab):
    assert "--nproc-per-node" in lab.call(RANKWARDEN, "run", "-h").stdout
    assert lab.call(sys.executable, ROOT / "cli.py", "run", "--no-python", "echo", "hi").stdout == "hi\n"


@pytest.mark.sweep
def test_it_installs_from_git_and_from_a_wheel_beside_supervisord(lab):
    source = lab / "source"
    shutil.copytree(ROOT / "supervisor", source / "supervisor", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "cli.py"):
        shutil.copy(ROOT / name, source)
    for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m."]):
        lab.call("git", *words, cwd=source, check=True)
    lab.call(sys.executable, "-m", "venv", "venv", check=True)
    pip, python = lab / "venv/bin/pip", lab / "venv/bin/python"
    lab.call(pip, "wheel", "--no-deps", f"git+file://{source}", check=True)
    lab.call(pip, "install", "supervisor", *lab.folder.glob("rankwarden-*.whl"), check=True)
    shutil.rmtree(source)

    installed = lab.call(pip, "show", "--files", "rankwarden").stdout.partition("Files:")[2].split()
    assert {path.split("/")[0].split("-")[0] for path in installed} == {"..", "rankwarden"}
    assert lab.call(python, "-c", "import supervisor.supervisord").returncode == 0
    job = lab.call(lab / "venv/bin/rankwarden", "run", lab.script("print(sys.prefix)"))
    assert (job.returncode, job.stdout) == (0, f"{lab / 'venv'}\n")


def test_check_prints_the_orders_and_only_warns_about_this_machine(lab):
    path = lab.file(
        "job.toml",
        """
        on_finish = { command = "true", timeout = 5 }
        [roles.trainer]
        command = "python train.py ${env.UNSET_TOKEN}"
        count = "gpu"
        grace = "5 min"
        [roles.tracker]
        kind = "sink"
        command = "no-such-program"
    """,
    )
    checked = lab.rankwarden("check", path, env={"CUDA_VISIBLE_DEVICES": ""})
    assert checked.returncode == 0
    assert re.findall(r"\d\. (\w+)", checked.stdout) == ["tracker", "trainer", "trainer", "tracker", "on_finish"]
    assert "longest stop takes 335 s" in checked.stdout
    assert all(word in checked.stderr for word in ("no-such-program", "train.py", "UNSET_TOKEN", "no gpu"))


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ('[roles.a]\ncommand = "touch ran"\ngrase = 1', [], "job.toml: roles.a.grase"),
        (
            '[roles.a]\ncommand = "touch ran ${env.UNSET_TOKEN}"',
            [],
            "job.toml: roles.a.command: the variable UNSET_TOKEN",
        ),
        ('[roles.a]\ncommand = "touch ran"', ["--no-python"], "--no-python is about the script"),
    ],
)
def test_a_bad_job_file_exits_2_and_starts_nothing(lab, text, flags, message):
    job = lab.run(*flags, lab.file("job.toml", text), command="up")
    assert job.status == 2
    assert message in job.stderr
    assert not (lab / "ran").exists()


@pytest.mark.parametrize(
    ("word", "advice"),
    [("python3", "Leave it out"), ("torchrun", "Leave it out"), ("bash", "--no-python"), ("missing.py", "directory\n")],
)
def test_a_program_in_place_of_the_script_gets_advice(lab, word, advice):
    done = lab.call(RANKWARDEN, "run", word, "train.py")
    assert done.returncode == 127 and advice in done.stderr
