"""The built package, away from the checkout, on the oldest and the newest Python that it supports."""

import json
import shutil
import sys

import pytest

from harness import ROOT, require


def install_python(lab, version):
    require(shutil.which("micromamba"), "micromamba, for other Pythons")
    options = ["--yes", "--quiet", "--prefix", lab / "env", "--channel", "conda-forge"]
    done = lab.call("micromamba", "create", *options, f"python={version}")
    assert done.returncode == 0, done.stderr
    return lab / "env/bin/python"


def check_private_apis(lab, python):
    for script in ("interpreter_checks.py", "state_checks.py"):
        done = lab.call(python, ROOT / "tests/unit/inside/checks" / script, ROOT / "supervisor/inside")
        assert done.returncode == 0 and done.stdout.startswith("passed"), done.stdout + done.stderr


def test_the_private_apis_of_the_oldest_python_that_a_job_may_use(lab):
    check_private_apis(lab, python := install_python(lab, "3.9"))
    done = lab.call(python, "-B", "-c", "from supervisor import *; print(should_stop())", cwd=ROOT)
    assert done.stdout == "False\n", done.stderr


@pytest.mark.parametrize("version", ["3.10", "3.13"])
def test_a_wheel_runs_a_job_and_reports_on_it(lab, version):
    python, rankwarden = install_python(lab, version), lab / "env/bin/rankwarden"
    check_private_apis(lab, python)
    shutil.copytree(ROOT, lab / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    done = lab.call(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", lab / "source")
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
    done = lab.call(python, "-c", "import rankwarden; print(rankwarden.launch(lambda n: n + 1, (1,)).values)")
    assert done.stdout == "[2]\n", done.stderr
