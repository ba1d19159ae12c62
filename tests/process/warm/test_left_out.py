"""Libraries that a fork would break are not preloaded."""

import pytest

from harness import role


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("import os; rank = os.environ['RANK']", "it reads RANK when it is imported"),
        (
            "import threading, time; threading.Thread(target=time.sleep, args=[99], daemon=True).start()",
            "starts threads",
        ),
        ("import socket; channel = socket.socket()", "it holds socket:"),
        ("import os; owner = os.getpid()", "asks for the process's id"),
        ("import random, secrets; token = secrets.token_hex()", "draws random bytes"),
        ("import mmap; counter = mmap.mmap(-1, 8)", "shared memory"),
        ("import uuid; run = uuid.uuid4()", "draws random bytes"),
        ("import random; run = random.Random().random()", "draws random numbers"),
        ("import random; random.seed(0)", "uses the global generator of random"),
        ("import tempfile; folder = tempfile.TemporaryDirectory()", "makes a temporary folder"),
    ],
)
@pytest.mark.parametrize("first", ["", "pass\n"], ids=["leading", "later"])
def test_a_library_that_a_fork_would_break_is_left_out(lab, library, code, reason, first):
    library(code)
    check = "import random, library, os\nprint(getattr(library, 'rank', os.environ['RANK']) == os.environ['RANK'])"
    script = lab.file("job.py", first + check)
    job = lab.run("--nproc-per-node", 2, "--preload", "library", script)
    assert (job.stdout, job.starts) == ("True\nTrue\n", ["warm"] * 2)
    assert reason in job.stderr


@pytest.mark.sweep_after_first
@pytest.mark.parametrize("first", ["", "pass"], ids=["leading", "later"])
def test_only_the_import_that_initializes_cuda_is_left_out(lab, library, first):
    # With no GPU, this stands for the mark that CUDA leaves on a process.
    library("import torch; torch.cuda._is_in_bad_fork = lambda: True", "timm")
    library("import sys; IS_PRELOADED = b'template' in open('/proc/self/cmdline', 'rb').read()", "einops")
    script = lab.file("job.py", f"{first}\nimport torch\nimport timm\nimport einops\nprint(einops.IS_PRELOADED)")
    lab.run(script)
    job = lab.run(script)
    assert (job.stdout, job.starts) == ("True\n", ["warm"])
    assert [(each["library"], "initializes CUDA" in each["reason"]) for each in job.events("not_preloaded")] == [
        ("timm", True)
    ]


@pytest.mark.sweep
def test_many_imports_that_initialize_cuda_leave_torch_preloaded(lab, library):
    library("", "timm")
    names = [f"timm.part{number}" for number in range(12)]
    for name in names:
        lab.file(
            f"site-packages/{name.replace('.', '/')}.py", "import torch; torch.cuda._is_in_bad_fork = lambda: True"
        )
    script = lab.file("job.py", "import torch, timm\npass\n" + "".join(f"import {name}\n" for name in names))
    lab.run(script)
    job = lab.run(script)
    assert (job.status, job.starts) == (0, ["warm"])
    assert {each["library"] for each in job.events("not_preloaded")} == set(names)


@pytest.mark.parametrize(
    ("variable", "start"),
    [("TRITON_DEBUG", "cold"), ("MKLDNN_VERBOSE", "cold"), ("TRITON_CACHE_DIR", "warm"), ("NCCL_DEBUG_FILE", "warm")],
)
def test_ranks_start_cold_if_they_differ_in_what_native_code_reads_as_it_loads(lab, library, variable, start):
    library("")
    job = lab.up(role("rank", "", count=2, env={variable: "${rank}"}), preload="library").wait()
    assert (job.status, job.starts) == (0, [start] * 2)


def test_a_library_of_triton_kernels_sees_tritons_variables(lab, library):
    library("import ctypes; getenv = ctypes.CDLL(None).getenv", "triton")
    library("import triton; IS_INTERPRETED = bool(triton.getenv(b'TRITON_INTERPRET'))", "timm")
    script = "import os\nif os.path.exists('switch'): os.environ['TRITON_INTERPRET'] = '1'\nimport timm\n"
    path = lab.file("job.py", script + "print(timm.IS_INTERPRETED)")
    assert lab.run(path).stdout == "False\n"
    (lab / "switch").touch()
    assert lab.run(path).stdout == "True\n"
