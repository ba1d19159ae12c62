"""The one queue of events for the core. Every part of the runtime posts to it, and only `Job` takes from it."""

import collections
from collections.abc import Callable

from ..core.records.events import Event


class EventQueue:
    def __init__(self) -> None:
        #: Called after each post, so an event is handled before `post` returns unless another is being handled.
        self.on_post: Callable[[], None] = lambda: None
        self._events: collections.deque[Event] = collections.deque()

    def __len__(self) -> int:
        return len(self._events)

    def post(self, event: Event) -> None:
        self._events.append(event)
        self.on_post()

    def put_first(self, event: Event) -> None:
        """For the answer to the action that is being carried out."""
        self._events.appendleft(event)

    def take(self) -> Event:
        return self._events.popleft()
