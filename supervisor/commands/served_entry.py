"""The file that a launcher under `rankwarden exec` runs. It imports rankwarden from where `exec` itself did."""

import importlib
import json
import os
import sys


def _leave_to_launcher(error: Exception, python: str, how: str, *words: str) -> None:
    """In a container, our Python's path may lead to another Python. Nothing of rankwarden can be imported here."""
    print(f"rankwarden: warning: this launch is left to its own launcher: {error!r}", file=sys.stderr)
    kind, _, number = how.partition("=")
    if kind == "answer":
        os.write(int(number), b"declined")
    else:
        del os.environ["RANKWARDEN_EXEC"]
        os.execv(python, [python, *words])


if __name__ == "__main__":
    handover = json.loads(os.environ["RANKWARDEN_EXEC"])
    sys.path[:] = handover["path"]
    try:
        served = importlib.import_module(".served", handover["package"])
    except Exception as error:
        _leave_to_launcher(error, *sys.argv[1:])
    else:
        served.main(*sys.argv[1:])
