"""The file that a launcher under `rankwarden exec` runs. It imports rankwarden from where `exec` itself did."""

import importlib
import json
import os
import sys

if __name__ == "__main__":
    handover = json.loads(os.environ["RANKWARDEN_EXEC"])
    sys.path[:] = handover["path"]
    importlib.import_module(".served", handover["package"]).main(*sys.argv[1:])
