"""Keeping an error in reporting or in relaying output from ending the job."""

import asyncio
import traceback
from collections.abc import Callable
from typing import Any

from ..core.records.journal import InternalError


class guarded:
    """An error ends only the block. It is recorded as `internal_error`. A generator would cost five times as much."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if not isinstance(error, Exception):
            return False
        asyncio.get_running_loop().call_exception_handler({"message": "a guarded step failed", "exception": error})
        return True


def internal_error(error: BaseException | None) -> InternalError:
    # With no lines of code, since reading them could block.
    frames = traceback.walk_tb(error.__traceback__ if error else None)
    lines = [f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}\n' for frame, line in frames]
    return InternalError(repr(error), "".join(["Traceback (most recent call last):\n", *lines, f"{error!r}\n"]))


def record_loop_errors(record: Callable[[InternalError], None]) -> None:
    """Each type of error that reaches the loop is recorded once, and the job goes on."""
    seen: set[str] = set()

    def on_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception") or RuntimeError(context["message"])
        if type(error).__name__ not in seen:
            seen.add(type(error).__name__)
            record(internal_error(error))

    asyncio.get_running_loop().set_exception_handler(on_error)
