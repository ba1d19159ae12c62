"""--keep-state, with scripts that know nothing of it."""

import signal

import pytest

from kept_training import LIGHTNING, TRANSFORMERS, check_killed_again_and_again, take_results, training_script


@pytest.mark.parametrize("body", [TRANSFORMERS, LIGHTNING], ids=["Transformers", "Lightning"])
def test_a_killed_trainer_ends_on_the_same_bits(lab, body):
    check_killed_again_and_again(lab, body, "--nproc-per-node=2", "--keep-state")


@pytest.mark.parametrize("body", [TRANSFORMERS, LIGHTNING], ids=["Transformers", "Lightning"])
def test_a_preempted_trainer_with_loader_workers_loses_nothing(lab, body):
    """The interval is so long that only the stop makes it copy."""
    hold = "step == 10 and (HERE / 'hold').exists() and (mark(f'at{RANK}'), await_mark('go'))"
    script, env = training_script(lab, body, on_step=hold), {"WORKERS": "1"}
    flags = "--nproc-per-node=2", "--keep-state", "--state-dir=kept", "--state-interval=1000"
    (lab / "hold").touch()
    job = lab.start(*flags, script, env=env)
    lab.await_marks("at0", "at1")
    job.signal(signal.SIGTERM).await_event("process_signalled", 2)
    (lab / "hold").rename(lab / "go")
    kept = job.wait().result["kept_state"]
    assert (job.result["outcome"], kept["step"], kept["steps_lost"], job.result["cut_short"]) == ("stopped", 10, 0, [])
    take_results(lab)
    assert lab.run(*flags, script, env=env).status == 0
    starts, resumed = take_results(lab)
    assert (starts, list((lab / "kept").glob("step-*"))) == ([10], [])
    assert lab.run(flags[0], script, env=env).status == 0
    assert take_results(lab) == ([0], resumed)
