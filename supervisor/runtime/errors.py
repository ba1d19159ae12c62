"""Keeping an error in reporting or relaying away from the job."""

import asyncio
import contextlib
import traceback
from collections.abc import Iterator

from ..core.records.journal import InternalError


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """An error ends only the block. The loop's handler records it as `internal_error`."""
    try:
        yield
    except Exception as error:
        asyncio.get_running_loop().call_exception_handler({"message": "a guarded step failed", "exception": error})


def internal_error(error: BaseException | None) -> InternalError:
    return InternalError(repr(error), "".join(traceback.format_exception(error)) if error else "")
