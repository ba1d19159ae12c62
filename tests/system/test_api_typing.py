"""What a user's mypy makes of `rankwarden.launch`."""

import re
import sys

from harness import ROOT

PROGRAM = """
    from datetime import timedelta
    from pathlib import Path
    import rankwarden

    options: rankwarden.Options = {"grace": timedelta(seconds=3), "run_dir": Path("run"), "nnodes": (1, 2)}
    result: rankwarden.Result = rankwarden.launch(print, (1,), **options)
    code: int = result.exit_code + len(result.values) + result.history[0].attempt
    with rankwarden.start(["train.py", "--lr", 0.1], nproc_per_node="gpu") as job:
        state: str = job.status().processes[0].state
    rankwarden.launch(print, max_restart=1)  # wrong
    rankwarden.start(print, start="hot")  # wrong
    result.exit_status  # wrong
    result.culprit.rank  # wrong
    job.wait().history[0].culprit.massage  # wrong
    rankwarden.lunch  # wrong
"""


def test_option_names_and_the_results_fields_are_checked(lab):
    (lab / "installed").mkdir()
    (lab / "installed/rankwarden").symlink_to(ROOT / "supervisor")
    lab.file("user.py", PROGRAM)
    said = lab.call(
        sys.executable, "-m", "mypy", "--strict", "user.py", env={"PYTHONPATH": str(lab / "installed")}
    ).stdout
    wrong = [number for number, line in enumerate(PROGRAM.splitlines()) if line.endswith("# wrong")]
    assert [int(number) for number in re.findall(r"^\S+:([0-9]+): error", said, re.MULTILINE)] == wrong, said
