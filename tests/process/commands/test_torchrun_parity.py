"""The same command line under the real torchrun and under rankwarden."""

import json
import os
import re
import socket

import pytest

from harness import RANKWARDEN, TORCHRUN

REPORT = """
import json, os, sys
seen = {"env": dict(os.environ), "argv": sys.argv, "command": sys.orig_argv, "path": sys.path, "cwd": os.getcwd()}
with open(f"seen{os.environ['RANK']}.json", "w") as file:
    json.dump(seen, file)
"""
UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"


def observe(lab, launcher, words, env):
    done = lab.call(*launcher, *words, env=env)
    assert done.returncode == 0, done.stderr
    files = sorted(lab.folder.glob("seen*.json"))
    ranks = [json.loads(file.read_text()) for file in files]
    for file in files:
        file.unlink()
    return ranks


def without_documented_differences(seen, fixed_port):
    """Each rule here is a row of the table in docs/torchrun.md."""
    env = {name: value for name, value in seen["env"].items() if not name.startswith("RANKWARDEN_")}
    env["PYTHONPATH"] = re.sub(r"^[^:]*/inside/boot(/\.)?:?", "", env.get("PYTHONPATH", ""))
    env["TORCHELASTIC_ERROR_FILE"] = env["TORCHELASTIC_ERROR_FILE"].partition("/attempt_")[2]
    env["TORCHELASTIC_RUN_ID"] = re.sub(UUID, "<uuid>", env["TORCHELASTIC_RUN_ID"])
    if not fixed_port:
        assert int(env.pop("MASTER_PORT")) > 1024
        assert env.pop("MASTER_ADDR")
    return seen | {"env": env}


@pytest.mark.parametrize(
    ("words", "env"),
    [
        (["report.py"], {}),
        (["--nproc_per_node=3", "--max-r", "2", "--role", "r", "report.py", "a b", "", "--x=$local_rank"], {}),
        (["--standalone", "--nproc-per", "cpu", "-m", "report", "${local_rank}x", "$$", "$HOME", "${rank}", "$"], {}),
        (["--nproc-per-node=2", "--master-port={port}", "--master_addr=localhost", "report.py", "--", "-x"], {}),
        (["--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=mine", "--log-dir=/dev/null", "report.py"], {}),
        (["--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "--no-python", "python", "report.py"], {}),
        (["--nproc-per-node=2", "--virtual-local-rank", "report.py"], {"CUDA_VISIBLE_DEVICES": "3, 5"}),
        (["--max-restarts=1", "report.py"], {"PET_NPROC_PER_NODE": "2", "PET_MAX_RESTARTS": "9", "PET_ROLE": "p"}),
        (
            ["--nproc-per-node=auto", "--signals-to-handle=SIGTERM,SIGUSR1", "report.py"],
            {"OMP_NUM_THREADS": "3", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "PYTHON_EXEC": "python3"},
        ),
    ],
)
def test_ranks_see_the_same_environment_and_arguments(lab, words, env):
    lab.file("report.py", REPORT)
    fixed_port = any("{port}" in word for word in words)
    with socket.create_server(("127.0.0.1", 0)) as free:
        words = [word.replace("{port}", str(free.getsockname()[1])) for word in words]
    theirs = observe(lab, [TORCHRUN], words, env)
    ours = observe(lab, [RANKWARDEN, "run"], words, env)
    assert ours
    assert [without_documented_differences(seen, fixed_port) for seen in ours] == [
        without_documented_differences(seen, fixed_port) for seen in theirs
    ]


@pytest.mark.parametrize(
    ("words", "env"),
    [
        (["-r", "0:1,1:2", "--tee=2:3"], {}),
        (["-t3", "--local-ranks-filter=0,2", "--duplicate-stdout-filters=out 0,a,,b", "--role=r"], {}),
        (["--tee=1", "--duplicate_stderr_filters=err"], {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "<${rank}> "}),
    ],
)
def test_log_flags_give_the_same_files_and_console(lab, words, env):
    lab.file("talk.sh", 'echo "said out $RANK"; echo "said a,b $RANK"; echo "said err $RANK" >&2')

    def outputs(*launcher):
        root = lab / os.path.basename(launcher[0])
        common = ["--nproc-per-node=3", f"--log-dir={root}", "--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0"]
        done = lab.call(*launcher, *common, "--rdzv-id=id", *words, "--no-python", "sh", "talk.sh", env=env)
        (run,) = root.glob("id_*")
        files = {
            str(path.relative_to(run)): path.is_file() and sorted(path.read_text().splitlines())
            for path in run.rglob("*")
        }
        return files, [
            sorted(line for line in text.splitlines() if "said" in line) for text in (done.stdout, done.stderr)
        ]

    assert outputs(RANKWARDEN, "run") == outputs(TORCHRUN)


def test_every_torchrun_flag_is_known():
    from torch.distributed.run import get_args_parser

    from rankwarden.commands.run import run

    theirs = {flag.replace("_", "-") for action in get_args_parser()._actions for flag in action.option_strings}
    assert theirs - {flag for param in run.params for flag in param.opts} == {"-h", "--help"}
