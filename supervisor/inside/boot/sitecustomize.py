"""Python imports this at start-up, because the supervisor puts its folder on PYTHONPATH.

It starts the probe or the hooks of `exec`, then imports any other `sitecustomize` on the path. Any Python
may run this, so it keeps to syntax that all of them accept.
"""

import os
import sys

folder = os.path.dirname(os.path.abspath(__file__))
entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
has_others = any(os.path.normpath(entry) != folder for entry in entries)
if os.path.join(folder, ".") in entries and has_others and folder in sys.path:
    # Spelt so, it stands for an empty PYTHONPATH. Beside other entries, that would have meant the current folder.
    sys.path.insert(sys.path.index(folder), os.path.abspath(""))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]

if sys.hexversion >= 0x03090000 and "_rankwarden_probe" not in sys.modules:
    try:
        package = sys.modules["_rankwarden_probe"] = type(sys)("_rankwarden_probe")
        package.__path__ = [os.path.dirname(folder)]
        if "RANKWARDEN_EXEC" in os.environ:
            __import__("_rankwarden_probe.exec.hooks", fromlist=["start"]).start()
        if "RANKWARDEN_EXEC" not in os.environ or "RANKWARDEN_PROBE" in os.environ:
            __import__("_rankwarden_probe.probe").probe.start()
    except Exception as error:
        sys.stderr.write("rankwarden: warning: this process runs without the probe: " + repr(error) + "\n")

if "RANKWARDEN_TEMPLATE" in os.environ:
    try:
        package.compat.cpython.importing.import_unlisted("_rankwarden_probe.warm.template").serve()
    except BaseException:
        # Only a fork that the supervisor has asked for may go on to the script.
        __import__("traceback").print_exc()
        os._exit(70)

# If there is no other, `site` ignores the ImportError. Python 2 would clear our globals if nothing held the module.
this_module = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
