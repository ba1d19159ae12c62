"""Whatever a script does between its imports, a library loads as it does under torchrun."""

import os
import random
import textwrap

import pytest

from disturbances import ALL, BEGINNING, ENDING, HARMFUL, HARMLESS, HERE, LOOK_AHEAD
from harness import sample_of
from launchers import Comparison, assert_same

#: More of them: RANKWARDEN_TEST_SEEDS=500 pytest tests/differential -k random
SEEDS = range(int(os.environ.get("RANKWARDEN_TEST_SEEDS", 12)))


def between_imports(code):
    return f"{BEGINNING}import timm\n{HERE}{code}\n{LOOK_AHEAD}{ENDING}"


@pytest.mark.parametrize("name", sample_of(ALL, 6))
def test_one_disturbance(lab, name):
    flags = ["--nproc-per-node=2"] * ("rank" in name)
    second = Comparison(lab, between_imports(ALL[name]), flags).check()
    assert ("timm.models" in second.loaded_in_ranks) == (name in HARMFUL)
    assert "timm" not in second.loaded_in_ranks


@pytest.mark.parametrize("name", sample_of(HARMFUL, 6))
def test_a_disturbance_that_the_first_attempt_did_not_show_starts_the_attempt_again(lab, name):
    """Compares with a cold start, which the test above compares with torchrun."""
    code = f"if os.environ['TORCHELASTIC_RESTART_COUNT'] == '1':\n{textwrap.indent(ALL[name], '    ')}"
    code = code.replace("= os.environ['RANK']", "= 'resumed'")
    comparison = Comparison(lab, f"{BEGINNING}import timm\n{HERE}{code}\n{ENDING}")
    warm, cold = comparison.rankwarden(), comparison.rankwarden("--start=cold")
    assert_same(warm, cold)
    assert (warm.job.result["attempts"], len(warm.job.result["history"])) == (2, 1)
    assert warm.job.stderr.count("the top of the script runs twice") == len(warm.job.events("attempt_repeated")) <= 1


def random_script(rng):
    imports = ["import timm", "import einops", "from timm import models", "import logging", "import json, random"]
    steps = rng.sample(imports, rng.randint(2, 4))
    for name in [*rng.sample(sorted(HARMLESS), rng.randint(1, 4)), *rng.sample(sorted(HARMFUL), rng.randint(0, 2))]:
        code = rng.choice(
            [ALL[name], ALL[name], f"if os.environ['RANK'] == '1':\n{textwrap.indent(ALL[name], '    ')}"]
        )
        steps.insert(rng.randint(0, len(steps)), HERE + code)
    steps.insert(rng.randint(0, len(steps)), "os.environ['TIMM_LEVEL'] = 'set'")
    steps.insert(rng.randint(0, len(steps)), LOOK_AHEAD)
    return BEGINNING + "\n".join(steps) + ENDING


@pytest.mark.parametrize("seed", sample_of(SEEDS, 6))
def test_random_disturbances(lab, seed):
    script = random_script(random.Random(seed))
    print(script)
    Comparison(lab, script, ["--nproc-per-node=2"]).check()
