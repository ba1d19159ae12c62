"""The interface that each store implements."""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable, Mapping
from typing import Any

LEADER = "leader"
#: Takes an event's name and its values:
#:
#:     located HOST PORT           where the store is, which may not be the endpoint
#:     proxied                     this node serves the store, and HOST is not its own address
#:     connected ADDRESS IS_HOST   this node is a member; ADDRESS is its own, on the route to the store
#:     board TEXT                  the latest board; earlier ones may be skipped
#:     mail TEXT...                messages for this node, or for the leader if it leads
#:     lead BOARD PRESENT          this node now leads; the last board or None, and the ids of the members
#:     gone ID                     for the leader: a member has left, or has expired
#:     waiting REASON              the store cannot be reached yet
#:     reached                     the store can be reached, though connecting may still take a while
#:     host_name IS_REACHABLE      whether other nodes could reach this one by its host name
#:     renewed SENT_AT             the renewal that was sent then has succeeded
#:     expired SENT_AT             it has failed, because this node's membership has expired
#:     refused REASON              the store is gone or is the wrong one; retrying will not help
#:     broken REASON               the connection has failed; a new one may work
Emit = Callable[..., None]
#: A host and a port.
Place = tuple[str, int]


class StoreUnusable(Exception):
    """The store is gone or is the wrong one, so retrying will not help."""


class Store:
    """Every method blocks. `config` has the endpoint, the run id, this node's id, and the node timeout."""

    def __init__(self, config: Mapping[str, Any], emit: Emit) -> None:
        self.config = config
        self.id: str = config["id"]
        self.emit = emit
        self.place: Place = config["host"], config["port"]
        #: Requests made so far, not counting renewals.
        self.operations = 0
        self.closed = threading.Event()

    def open(self) -> None:
        """Become a member. With `resume` in the config, this id is already a member unless it has expired."""
        raise NotImplementedError

    def renew(self) -> bool:
        """Renew this node's membership. Returns False if it has already expired."""
        raise NotImplementedError

    def send(self, to: str, text: str) -> None:
        raise NotImplementedError

    def publish(self, text: str) -> None:
        """Has no effect unless this node still leads."""
        raise NotImplementedError

    def leave(self) -> None:
        raise NotImplementedError

    def in_background(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except Exception as error:
                if not self.closed.is_set():
                    self.emit("broken", short_message(error))

        threading.Thread(target=guarded, daemon=True).start()

    def own_address(self) -> str:
        """This node's address on the route to the store. Raises OSError if nothing listens at the endpoint."""
        return address_towards(self.place)


def address_towards(place: Place) -> str:
    with socket.create_connection(place, timeout=2.0) as probe:
        return str(probe.getsockname()[0])


def short_message(error: BaseException) -> str:
    lines = str(getattr(error, "detail_text", None) or error).strip().splitlines()
    return (lines[0] if lines else type(error).__name__)[-300:]
