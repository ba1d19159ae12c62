"""The built package, away from the checkout, on the oldest and the newest Python that it supports."""

import json
import shutil
import sys

import pytest

from harness import ROOT, require


@pytest.mark.parametrize("version", ["3.10", "3.13"])
def test_a_wheel_runs_a_job_and_reports_on_it(lab, version):
    require(shutil.which("micromamba"), "micromamba, for other Pythons")
    shutil.copytree(ROOT, lab / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    python, rankwarden = lab / "env/bin/python", lab / "env/bin/rankwarden"
    for command in (
        [
            "micromamba",
            "create",
            "--yes",
            "--quiet",
            "--prefix",
            lab / "env",
            "--channel",
            "conda-forge",
            f"python={version}",
        ],
        [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", lab / "source"],
    ):
        done = lab.call(*command)
        assert done.returncode == 0, done.stderr
    shutil.rmtree(lab / "source")
    script = lab.script("""
        import rankwarden
        rankwarden.heartbeat()
        if ATTEMPT == 0 and RANK == 1:
            raise ValueError("%d.%d" % sys.version_info[:2])
    """)
    flags = ["--nproc-per-node=2", "--max-restarts=1", "--start=warm", "--preload=decimal", "--metrics-port=0"]
    assert lab.call(rankwarden, "run", *flags, script).returncode == 0
    report = json.loads(lab.call(rankwarden, "report", "--json", "--html=page.html").stdout)
    assert report["attempts"][0]["culprit"]["message"] == f"ValueError: {version}"
    assert "<canvas" in (lab / "page.html").read_text()
