"""The line on kept state in `status`."""

from rankwarden.report.kept_state import NOTHING_YET, line


def test_a_running_job_with_no_copy_yet_does_not_sound_safe():
    assert line(NOTHING_YET, is_running=True) == "kept state: none yet"
    assert line({**NOTHING_YET, "step": 1}, is_running=True) == "kept state: step 1 is in memory; no step lost"
