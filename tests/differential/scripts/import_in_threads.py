# preloaded: timm.models
"""In the second attempt, eight threads import one library at once."""

import os
from concurrent.futures import ThreadPoolExecutor

import timm


def use(_):
    import timm.models

    return timm.models.SAW["function"], timm.seed()


run = ThreadPoolExecutor(8).map if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1" else map
print("SEEN", set(run(use, range(8))), timm.has_models)
