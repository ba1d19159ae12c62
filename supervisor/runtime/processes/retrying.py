"""Trying again, without blocking the loop, while the machine is short of something."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ...system import shortage

T = TypeVar("T")


async def retrying(call: Callable[[], Awaitable[T]], on_shortage: Callable[[Exception], None] = lambda _: None) -> T:
    for pause in shortage.pauses():
        try:
            return await call()
        except Exception as error:
            if not shortage.is_shortage(error):
                raise
            on_shortage(error)
        await asyncio.sleep(pause)
    return await call()


async def retrying_on_loop(call: Callable[[], T]) -> T:
    """For a call that does not block."""

    async def attempt() -> T:
        return call()

    return await retrying(attempt)
