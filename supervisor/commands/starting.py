"""What `run` and `up` share."""

import os
import sys
from typing import NoReturn

from ..plan.model import Plan
from ..runtime.guardian import guard
from ..runtime.prepare import prepare


def count_devices(kind: str) -> int:
    from ..system import devices

    return devices.count_devices(kind, os.environ, os.environ.get("PYTHON_EXEC") or sys.executable)


def start(plan: Plan) -> NoReturn:
    run = prepare(plan)
    if plan.settings.detach:
        from ..runtime.detach import detach

        detach(run)
    guard(run)
