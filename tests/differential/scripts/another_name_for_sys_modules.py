"""A library looks at `sys.modules` by another name, and only the second attempt has put a stub there first."""

import os
import sys
import types

import timm

stub = types.ModuleType("timm_backend")
stub.NAME = "mine"
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
    sys.modules["timm_backend"] = stub

import timm.extra

sys.modules["timm_backend"] = stub
print("SEEN", timm.extra.BACKEND, timm.extra.backend_now(), timm.extra.modules is sys.modules)
