"""SIGTERM to a script with no handler is delayed while a checkpoint is being saved, and at no other time."""

import os
import signal
import textwrap
import time
from pathlib import Path

import pytest
import torch

from harness import wait_for
from nodes import Nodes
from rankwarden.system.ports import Port

SAVING = """
    import threading

    class Gate:
        '''Holds up the save that pickles it, until the test has sent the signal.'''
        def __reduce__(self):
            pause()
            return int, ()

    def pause():
        mark(f"saving{RANK}", os.getpid())
        await_mark("go")

    def checkpoint(first=Gate, between=lambda: None):
        os.mkdir("draft")
        torch.save(first(), "draft/model")
        between()
        torch.save({}, "draft/optimizer")
        Path("draft/meta").write_text("{}")
        os.replace("draft", "whole")

    def checkpoint_on_a_thread():
        threading.Thread(target=checkpoint, args=(Gate, lambda: time.sleep(1)), daemon=True).start()

    model = torch.nn.Linear(1, 1)

    def train():
        try:
            while True:
                model(torch.ones(1))
                note("step")
                time.sleep(0.01)
        finally:
            note("finally")
"""
TERM = "os.kill(os.getpid(), signal.SIGTERM); time.sleep(0.01)"
FILES = ["meta", "model", "optimizer"]


def saving_script(lab, body):
    return lab.torch_script(textwrap.dedent(SAVING) + textwrap.dedent(body))


def is_pending(pid):
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status["ShdPnd"], 16) >> (signal.SIGTERM - 1) & 1


def stop_in_the_save(lab, job, ranks=1, then=lambda: None):
    (pid,) = lab.await_marks("saving0")
    job.signal(signal.SIGTERM).await_event("process_signalled", count=ranks)
    wait_for(lambda: not Path(f"/proc/{pid}").exists() or not is_pending(pid), "the signal to be taken")
    then()
    (lab / "go").touch()
    assert (job.wait().result["outcome"], job.result["cut_short"]) == ("stopped", [])


def whole(lab):
    return sorted(path.name for path in (lab / "whole").glob("*"))


@pytest.mark.parametrize(
    "body",
    [
        pytest.param("checkpoint(); train()", id="inside a save"),
        pytest.param("checkpoint(dict, pause); train()", id="between two saves"),
    ],
)
def test_a_checkpoint_of_several_files_is_whole_and_no_step_follows(lab, body):
    stop_in_the_save(lab, lab.start("--grace", "1h", saving_script(lab, body)))
    assert (whole(lab), lab.notes) == (FILES, ["finally"])


@pytest.mark.parametrize(
    "body",
    [
        pytest.param("checkpoint()", id="the script ends"),
        pytest.param("checkpoint(); idle()", id="no step ever comes"),
        pytest.param("checkpoint_on_a_thread(); train()", id="on a daemon thread"),
        pytest.param("checkpoint_on_a_thread(); await_mark('go')", id="that outlasts the script"),
    ],
)
def test_the_wait_ends_without_a_step_too(lab, body):
    stop_in_the_save(lab, lab.start("--grace", "1h", saving_script(lab, body)))
    assert whole(lab) == FILES


def test_between_endless_saves_it_unwinds_before_the_grace_is_over(lab):
    script = saving_script(
        lab,
        """
        try:
            while True:
                torch.save(Gate(), "model")
                time.sleep(0.1)
        finally:
            note("finally")
            os._exit(0)
        """,
    )
    stop_in_the_save(lab, lab.start("--grace", 3, script))
    assert (lab.notes, torch.load(lab / "model", weights_only=False)) == (["finally"], 0)


def test_a_long_native_write_is_not_taken_for_a_process_that_cannot_unwind(lab):
    """The write holds the GIL, so only faulthandler can show where it is."""
    lab.file(
        "safetensors/flax.py",
        """
        import ctypes, subprocess
        def save_file():
            ctypes.PyDLL(None).system(b"touch saving; sleep 5")
        """,
    )
    lab.file("safetensors/__init__.py", "")
    job = lab.start(lab.script("import safetensors.flax; safetensors.flax.save_file(); note('saved')"))
    lab.await_marks("saving")
    assert (job.signal(signal.SIGTERM).wait().result["cut_short"], lab.notes) == ([], ["saved"])


def test_peers_stay_for_the_barriers_of_another_ranks_checkpoint(lab):
    """Rank 1 is blocked in a barrier for longer than it has to begin unwinding. Rank 2 has not got there yet."""
    script = saving_script(
        lab,
        """
        join()
        if RANK == 0:
            checkpoint(between=lambda: (time.sleep(1), dist.barrier(), dist.barrier()))
        else:
            RANK == 2 and await_mark("go")
            dist.barrier(), dist.barrier()
        train()
        """,
    )
    job = lab.start("--nproc-per-node", 3, "--grace", "1h", script)
    stop_in_the_save(lab, job, 3, then=lambda: (job.await_event("process_holds_sigterm"), time.sleep(2)))
    assert whole(lab) == FILES


def test_so_do_peers_on_another_node(lab):
    script = saving_script(
        lab,
        """
        join()
        if RANK == 0:
            checkpoint(between=lambda: (dist.barrier(), dist.barrier()))
        else:
            await_mark("go")
            dist.barrier(), dist.barrier()
        train()
        """,
    )
    jobs = Nodes(lab, "c10d", Port().number).start_all(2, "--grace", "1h", script)
    lab.await_marks("saving0")
    jobs[0].signal(signal.SIGTERM).await_event("process_holds_sigterm")
    (lab / "go").touch()
    assert ([job.wait().result["cut_short"] for job in jobs], whole(lab)) == ([[], []], FILES)


def test_also_if_the_save_and_the_stop_reach_the_supervisors_together(lab):
    lab.imports_torch_first = True
    script = saving_script(
        lab,
        """
        join()
        mark(f"up{RANK}")
        if RANK == 0:
            await_mark("begin")
            checkpoint(between=lambda: (dist.barrier(), dist.barrier()))
        else:
            await_mark("go")
            dist.barrier(), dist.barrier()
        train()
        """,
    )
    jobs = Nodes(lab, "c10d", Port().number).start_all(2, "--grace", "1h", script)
    lab.await_marks("up0", "up1")
    first, second = (job.supervisor_pid for job in jobs)
    for pid in (first, second):
        os.kill(pid, signal.SIGSTOP)
    os.kill(first, signal.SIGTERM)
    (lab / "begin").touch()
    lab.await_marks("saving0")
    os.kill(first, signal.SIGCONT)
    jobs[0].await_event("stop_requested")
    os.kill(second, signal.SIGCONT)
    jobs[1].await_event("process_signalled")
    jobs[0].await_event("process_holds_sigterm")
    (lab / "go").touch()
    assert ([job.wait().result["cut_short"] for job in jobs], whole(lab)) == ([[], []], FILES)


def test_a_survivor_finishes_its_save_when_a_peer_fails(lab):
    script = saving_script(
        lab,
        """
        if ATTEMPT:
            sys.exit(torch.load("whole/model", weights_only=False))
        join()
        if RANK == 1:
            await_mark("saving0")
            raise OSError("link flapped")
        checkpoint()
        while True:
            step()
        """,
    )
    job = lab.start("--nproc-per-node", 2, "--max-restarts", 1, "--grace", "1h", script)
    job.await_event("process_signalled")
    (lab / "go").touch()
    assert (job.wait().status, job.result["history"][0]["culprit"]["rank"]) == (0, 1)


@pytest.mark.parametrize("call", ["save", "async_save"])
def test_a_distributed_checkpoint_is_whole(lab, call):
    script = saving_script(
        lab,
        f"""
        import torch.distributed.checkpoint as dcp
        class Slow(dcp.FileSystemWriter):
            def write_data(self, *arguments):
                pause()
                return super().write_data(*arguments)
        join()
        try:
            dcp.{call}({{f"w{{RANK}}": torch.ones(2)}}, storage_writer=Slow("whole"))
            train()
        finally:
            os._exit(0)
        """,
    )
    stop_in_the_save(lab, lab.start("--nproc-per-node", 2, "--grace", "1h", script), 2)
    assert whole(lab) == [".metadata", "__0_0.distcp", "__1_0.distcp"]


def test_the_trainers_checkpoint_is_whole(lab):
    script = saving_script(
        lab,
        """
        from transformers import Trainer, TrainingArguments
        class Model(torch.nn.Linear):
            def forward(self, x):
                return {"loss": super().forward(x).sum()}
        class Slow(Trainer):
            def _save_optimizer_and_scheduler(self, folder):
                pause()
                super()._save_optimizer_and_scheduler(folder)
        arguments = TrainingArguments("out", max_steps=10**6, save_steps=2, use_cpu=True, report_to=[])
        Slow(Model(1, 1), arguments, train_dataset=[{"x": torch.ones(1)}] * 64).train()
        """,
    )
    stop_in_the_save(lab, lab.start("--grace", "1h", "--start", "cold", script))
    (folder,) = (lab / "out").glob("checkpoint-*")
    assert {"model.safetensors", "optimizer.pt", "trainer_state.json"} <= {path.name for path in folder.iterdir()}


def test_sigterm_just_after_a_safetensors_file_waits_for_the_rest(lab):
    script = lab.script(f"""
        import numpy, safetensors.numpy
        safetensors.numpy.save_file(dict(weight=numpy.ones(2)), "model")
        {TERM}
        note("index written")
    """)
    assert (lab.run(script).status, lab.notes) == (0, ["index written"])


SWALLOWERS = {
    "generator": "def batches():\n  try: yield\n  finally: term()\ndef run(): next(batches())",
    "destructor": "class Held:\n  def __del__(self): term()\ndef run(): Held()",
    "endless destructor": "class Held:\n  def __del__(self): term(); idle()\ndef run(): Held()",
    "weakref": "import weakref\ndef run(): weakref.finalize(set(), term)",
    "at fork": "os.register_at_fork(after_in_parent=term)\ndef run(): os.fork() or os._exit(0)",
    "gc": "import gc\ndef run(): gc.callbacks.append(lambda *_: gc.callbacks.clear() or term()); gc.collect()",
    "bare except": "def run():\n  try: term()\n  except: pass",
    "retry loop": "def run():\n  while True:\n    try: term()\n    except BaseException: continue",
    "kept": "def run(kept=[]):\n  try: term()\n  except BaseException as error: kept.append(error)\n  idle()",
    "import": "Path('lib.py').write_text('import __main__; __main__.term()')\n"
    "def run():\n  try: import lib\n  except: pass",
}


@pytest.mark.parametrize("place", SWALLOWERS)
def test_sigterm_is_never_swallowed(lab, place):
    body = f"def term(): {TERM}\n{SWALLOWERS[place]}\ntry:\n  run()\n  note('went on')\nfinally:\n  note('finally')"
    job = lab.run(lab.script(body))
    assert (job.status, lab.notes, job.log(0, "stderr").exists()) == (143, ["finally"], False)


def test_what_follows_the_swallowing_is_left_only_its_clean_up(lab):
    script = lab.script(f"""
        class Resource:
            def __enter__(self): pass
            def __exit__(self, *_): note("closed")
        try:
            with Resource():
                try:
                    {TERM}
                except BaseException:
                    note("logged")
        finally:
            time.sleep(0.5)
            note("finally")
    """)
    assert (lab.run(script).status, lab.notes) == (143, ["logged", "closed", "finally"])


def test_a_file_that_is_opened_after_the_swallowing_is_not_emptied(lab):
    lab.file("model", "good")
    script = lab.script(f"""
        try:
            {TERM}
        except:
            pass
        with open("model", "w") as file:
            file.write("new")
    """)
    assert (lab.run(script).status, (lab / "model").read_text()) == (143, "good")


def test_the_destructors_of_an_unwound_script_are_not_interrupted(lab):
    script = lab.script(f"""
        class Upload:
            def __del__(self):
                time.sleep(1.5)
                note("sent")
        def main():
            upload = Upload()
            {TERM}
        main()
    """)
    assert (lab.run(script).status, lab.notes) == (143, ["sent"])


def test_once_the_next_step_has_begun_an_old_save_holds_nothing(lab):
    script = saving_script(
        lab,
        f"""
        checkpoint(dict)
        torch.optim.SGD(model.parameters()).step()
        {TERM}
        note("went on")
        """,
    )
    assert (lab.run(script).status, lab.notes) == (143, [])


@pytest.mark.sweep_after_first
@pytest.mark.parametrize(
    "between",
    [
        pytest.param("torch.jit.trace(model, torch.ones(1))", id="traced"),
        pytest.param("torch.export.export(model, (torch.ones(1),))", id="exported"),
    ],
)
def test_the_forward_pass_of_an_export_is_no_step(lab, between):
    step = "torch.optim.SGD(model.parameters()).step()"
    script = saving_script(lab, f"{step}; checkpoint(between=lambda: {between}); train()")
    stop_in_the_save(lab, lab.start("--grace", "1h", script))
    assert (whole(lab), lab.notes) == (FILES, ["finally"])


def test_sigterm_just_after_a_save_in_the_old_format_waits_for_the_rest(lab):
    save = "torch.save({}, 'model', _use_new_zipfile_serialization=False)"
    job = lab.run(saving_script(lab, f"{save}; {TERM}; note('index written')"))
    assert (job.status, lab.notes) == (0, ["index written"])


@pytest.mark.sweep
def test_lightnings_own_handler_waits_for_its_checkpoint(lab):
    """The handler broadcasts, which inside a save deadlocks with the barrier that the other rank is in."""
    script = saving_script(
        lab,
        """
        import lightning
        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = model
            def training_step(self, batch):
                return self.layer(batch).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())
            def on_save_checkpoint(self, checkpoint):
                checkpoint["gate"] = Gate()
                note(type(signal.getsignal(signal.SIGTERM)).__name__)
        saver = lightning.pytorch.callbacks.ModelCheckpoint("whole", "first", every_n_train_steps=2, save_last=True)
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", callbacks=[saver], logger=False)
        trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(64, 1)))
        """,
    )
    stop_in_the_save(lab, lab.start("--nproc-per-node", 2, "--grace", 20, script), 2)
    assert (whole(lab), set(lab.notes)) == (["first.ckpt", "last.ckpt"], {"_HandlersCompose"})


def test_a_sigterm_from_elsewhere_ends_a_rank_whose_thread_never_does(lab):
    script = lab.script(f"import threading; threading.Thread(target=idle).start(); {TERM}")
    job = lab.start("--grace", 0.5, script)
    assert (job.process.wait(15), job.culprit["cause"]) == (143, "signal")
