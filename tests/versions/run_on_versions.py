"""Runs the tests that depend on the versions of Python and torch, in each environment.

    run_on_versions.py [--only ENVIRONMENT] [pytest's arguments]

Arguments that name tests take the place of the usual ones.
"""

import argparse
import os
import subprocess

from version_environments import CHECKOUT, VERSIONS, environment

TESTS = ["tests/versions", "tests/unit/inside", "tests/process/warm", "tests/process/probe"]
TESTS += [f"tests/process/{name}.py" for name in ("diagnosis/test_waits", "diagnosis/test_survivors")]
TESTS += ["tests/process/units/test_ranks_store.py"]


def passes_in(name, arguments):
    with environment(name) as programs:
        print(f"{name}, Python {VERSIONS[name][0]}", flush=True)
        variables = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}"}
        # Nothing was compiled when it was installed, so each process would compile torch again.
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
        command = [programs / "pytest", "--override-ini", f"testpaths={' '.join(TESTS)}", *arguments]
        return subprocess.run(command, cwd=CHECKOUT, env=variables).returncode == 0


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--only", choices=VERSIONS, action="append")
    options, arguments = parser.parse_known_args()
    passed = {name: passes_in(name, arguments) for name in options.only or VERSIONS}
    for name, has_passed in passed.items():
        print(f"{name}: {'passed' if has_passed else 'FAILED'}")
    raise SystemExit(not all(passed.values()))


if __name__ == "__main__":
    main()
