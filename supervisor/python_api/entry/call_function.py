"""The script of a rank that runs a function. It is alone in its folder, which Python puts on the path."""

import marshal
import os
import sys

with open(os.path.join(os.environ["RANKWARDEN_CALL"], "path"), "rb") as file:
    sys.path[:] = marshal.load(file)

from rankwarden.python_api import in_rank  # type: ignore[import-not-found]

if __name__ == "__main__":
    in_rank.run(globals())
else:
    # multiprocessing runs this again in a worker that it spawns, which may be sent the caller's classes.
    in_rank.load(globals())
