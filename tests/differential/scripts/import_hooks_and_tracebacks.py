"""What a script can see of the import system."""

import importlib.util
import os
import sys
import traceback
import warnings

import timm

print("SEEN", [getattr(each, "__name__", type(each).__name__) for each in (*sys.meta_path, *sys.path_hooks)])
spec = importlib.util.find_spec("timm.models")
print("SEEN", type(spec.loader).__name__, sorted(vars(spec.loader)), "timm.models" in sys.modules)

import timm.models

print("SEEN", type(timm.models.__loader__).__name__, timm.models.__spec__.name)
sys.path.insert(0, "out")
sys.dont_write_bytecode = True
with open("out/broken.py", "w") as file:
    file.write("import warnings\nwarnings.warn('old', stacklevel=2)\n1 / 0")
with warnings.catch_warnings(record=True) as caught:
    for name in ("broken", "absent"):
        try:
            __import__(name)
        except Exception as error:
            print("SEEN", [os.path.basename(frame.filename) for frame in traceback.extract_tb(error.__traceback__)])
print("SEEN", [os.path.basename(each.filename) for each in caught])
