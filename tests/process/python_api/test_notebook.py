"""`launch` and `start` in a real Jupyter kernel."""

import json
import sys

import psutil
import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager

from harness import PATIENCE, descendants, wait_for


class Notebook:
    def __init__(self, lab):
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        lab.file("kernels/ours/kernel.json", json.dumps({"argv": argv, "display_name": "ours", "language": "python"}))
        specs = KernelSpecManager(kernel_dirs=[str(lab / "kernels")])
        self.kernel = KernelManager(kernel_name="ours", kernel_spec_manager=specs, transport="ipc", ip=str(lab / "k"))
        self.kernel.start_kernel(cwd=str(lab.folder), env=lab.env | {"IPYTHONDIR": str(lab / "ipython")})
        self.client = self.kernel.client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE)

    def output_of(self, cell):
        """What the cell with that id shows when it has finished."""
        shown = ""
        while True:
            message = self.client.get_iopub_msg(timeout=PATIENCE)
            if message["parent_header"].get("msg_id") == cell:
                content = message["content"]
                if content.get("execution_state") == "idle":
                    return shown
                shown += content.get("text", "") + content.get("ename", "") + content.get("evalue", "")

    def begin(self, code):
        return self.client.execute(code, stop_on_error=False)

    def run(self, code):
        return self.output_of(self.begin(code))

    def children(self):
        return psutil.Process(self.kernel.provisioner.pid).children(recursive=True)


@pytest.fixture
def notebook(here):
    notebook = Notebook(here)
    yield notebook
    notebook.client.stop_channels()
    notebook.kernel.shutdown_kernel(now=True)
    wait_for(lambda: not descendants())


DEFINITIONS = """
import dataclasses, os, pathlib, subprocess, time, rankwarden

@dataclasses.dataclass
class Score:
    loss: float

def train(rate):
    rank = int(os.environ["RANK"])
    print("hello from", rank)
    return Score(1 / rate + rank)

def for_ever(name):
    subprocess.Popen(["sleep", "1000"], start_new_session=True)
    pathlib.Path(name).touch()
    time.sleep(1000)
"""


def test_a_function_from_a_cell_runs_shows_its_output_and_ends_on_an_interrupt(here, notebook):
    assert notebook.run(DEFINITIONS) == ""
    shown = notebook.run("print(rankwarden.launch(train, (2,), nproc_per_node=2).values == [Score(0.5), Score(1.5)])")
    assert {"hello from 0", "hello from 1", "True"} <= set(shown.splitlines()), shown
    shown = notebook.run("print('cause:', rankwarden.launch(train, (0,)).culprit.cause)")
    assert "|     return Score(1 / rate + rank)" in shown and "cause: exception" in shown

    cell = notebook.begin("rankwarden.launch(for_ever, ('up',), nproc_per_node=2)")
    here.await_marks("up")
    notebook.kernel.interrupt_kernel()
    assert "KeyboardInterrupt" in notebook.output_of(cell)
    assert len(descendants()) == 1 and not notebook.children()

    # A job in the background outlasts the interrupt of another cell, but not the kernel.
    notebook.run("job = rankwarden.start(for_ever, ('background',))")
    cell = notebook.begin("pathlib.Path('sleeping').touch(); time.sleep(1000)")
    here.await_marks("background", "sleeping")
    notebook.kernel.interrupt_kernel()
    assert "KeyboardInterrupt" in notebook.output_of(cell)
    assert notebook.run("print(job.status().state)") == "running\n"
