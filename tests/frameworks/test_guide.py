"""The commands of docs/guide.md, in their order, with a model that is small and needs no download."""

import json
import os
import re
import signal

from harness import ROOT, descendants, wait_for

COMMANDS = re.findall(r"^(?:torchrun|rankwarden) .*", (ROOT / "docs/guide.md").read_text(), re.MULTILINE)
STEPS = 150
TINY_MODEL = """
    from tokenizers import ByteLevelBPETokenizer
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    (tokenizer := ByteLevelBPETokenizer()).train_from_iterator([], vocab_size=256)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("tiny")
    GPT2LMHeadModel(GPT2Config(vocab_size=256, n_positions=32, n_embd=64, n_layer=4, n_head=2)).save_pretrained("tiny")
"""


def test_a_job_that_is_killed_and_stopped_ends_with_torchruns_weights(lab):
    def call(command):
        script = f"{ROOT}/examples/finetune.py --model tiny --steps {STEPS}"
        done = lab.call(*command.replace("examples/finetune.py", script).split(), env={"HF_HUB_OFFLINE": "1"})
        assert done.returncode == 0, done.stderr
        return done.stdout

    def weights_of(command):
        return re.findall(rf"weights after {STEPS} steps: \w+", call(command))

    def await_kept_step(resumes):
        def look():
            now = json.loads(call("rankwarden status --json"))
            assert now["finished"] is None
            kept = now["kept_state"]
            return kept and kept["step"] and kept["resumes"] == resumes and now

        return wait_for(look, pause=0.2)

    lab.call("python", lab.script(TINY_MODEL), check=True)
    torchrun, one_word, detach, status, stop, again, ls, logs, report = COMMANDS
    assert one_word == torchrun.replace("torchrun", "rankwarden run")
    (expected,) = weights_of(torchrun)

    job = call(detach).strip()
    os.kill(await_kept_step(resumes=0)["processes"][1]["pid"], signal.SIGKILL)
    await_kept_step(resumes=1)
    assert "killed by SIGKILL" in call(status)
    call(stop)
    wait_for(lambda: not descendants())
    kept = json.loads(call("rankwarden status --json"))["kept_state"]
    assert 0 < kept["step"] < STEPS

    assert weights_of(again) == [expected]
    assert job in call(ls) and expected in call(logs)
    call(report)
    assert (lab / "report.html").stat().st_size
