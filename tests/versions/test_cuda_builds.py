"""What only a CUDA build of torch shows, with or without a GPU."""

import importlib.util
import mmap
import os
import shutil
import sys
from pathlib import Path

import pytest

from harness import require
from rankwarden.inside.warm import libraries


def starts(job):
    return [entry["start"] for entry in job.events("process_started")]


@pytest.mark.parametrize("first", ["", "pass"], ids=["leading", "later"])
def test_cpp_extension_is_left_to_the_rank_and_the_rest_of_torch_is_preloaded(lab, first):
    script = f"{first}\nimport torch\nimport torch.utils.cpp_extension\nprint(torch.cuda._is_in_bad_fork())"
    # With a toolkit, the import asks CUDA for its devices.
    runs = [lab.run(path, env={"CUDA_HOME": str(lab.folder)}) for path in [lab.file("job.py", script)] * 2]
    assert ([job.stdout for job in runs], starts(runs[1])) == (["False\n"] * 2, ["warm"])
    assert {each["library"] for each in runs[1].events("not_preloaded")} == {"torch.utils.cpp_extension"}


def test_triton_sees_a_variable_that_the_script_sets_only_on_a_later_run(lab):
    if not (Path(importlib.util.find_spec("triton").origin).parent / "knobs.py").exists():
        pytest.skip("this Triton has no knobs, and reads TRITON_DEBUG when it compiles")
    script = """
        import torch
        import os
        if os.path.exists("switch"):
            os.environ["TRITON_DEBUG"] = "1"
        import torch._dynamo, triton
        print(triton.knobs.runtime.debug)
    """
    path = lab.file("job.py", script)
    assert lab.run(path).stdout == "False\n"
    (lab / "switch").touch()
    assert lab.run(path).stdout == "True\n"


LOGS_GETENV = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

char *getenv(const char *name) {
    Dl_info caller;
    if (dladdr(__builtin_return_address(0), &caller))
        dprintf(1, "getenv %s %s\n", name, caller.dli_fname);
    return ((char *(*)(const char *))dlsym(RTLD_NEXT, "getenv"))(name);
}
"""


def test_the_template_knows_every_variable_that_native_code_reads_as_torch_loads(lab):
    require(shutil.which("cc"), "a C compiler")
    assert lab.call("cc", "-shared", "-fPIC", "-o", "log.so", lab.file("log.c", LOGS_GETENV), "-ldl").returncode == 0
    done = lab.call(sys.executable, "-c", "import torch._dynamo", env={"LD_PRELOAD": str(lab / "log.so")})
    reads = {tuple(line.split(" ", 2)[1:]) for line in done.stdout.splitlines() if line.startswith("getenv ")}
    reads = {(name, file) for name, file in reads if libraries.is_installed(file)}
    assert done.returncode == 0 and len(reads) > 20
    assert {name for name, _ in reads if libraries.is_read_when_used(name)} == set()
    # The template finds any other name by a search of the files that were loaded together.
    unlisted = {(name, Path(file)) for name, file in reads if not libraries.is_read_at_start(name)}
    assert {name for name, reader in unlisted if not is_named_in_or_beside(reader, name)} == set()


def is_named_in_or_beside(library, variable):
    """c10 reads variables for torch's other libraries."""
    for path in [library, *library.parent.glob("*.so")]:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            if contents.find(os.fsencode(variable) + b"\0") >= 0:
                return True
    return False
