"""The second attempt skips an import that the first made, and must see none of its effects."""

import atexit
import logging
import os
import sys
import warnings

import timm

if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    import timm.models

atexit.register(lambda: print("SEEN", sorted(name for name in sys.modules if name.startswith(("timm", "einops")))))
print("SEEN", timm.seed(), timm.has_models, sorted(logging.root.manager.loggerDict), len(warnings.filters))
