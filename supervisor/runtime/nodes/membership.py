"""This node's connection to the store and its lease, and what happens when they fail."""

import asyncio
import contextlib
import os
import time
from collections.abc import Sequence
from typing import Any, Protocol

from ...cluster.lease import Lease, renewal_interval
from ...core.records import journal as j
from ...plan.model import Rendezvous
from ...system.spawn import SpawnError
from ..journal import Journal
from ..processes.children import Processes
from ..processes.retrying import retrying
from ..startup.run import Run
from .store_helper import StoreHelper, python_for

_REPORT_AFTER = 5.0
_RESPAWN_PAUSE = 0.5
_LEAVE_TIMEOUT = 2.0
_IMPORT_TORCH_TIMEOUT = 120.0


class MembershipListener(Protocol):
    @property
    def could_be_replaced(self) -> bool:
        """Whether the others may start a new group once they give this node up."""

    @property
    def has_joined(self) -> bool:
        """Whether a job has admitted this node. Until then, the store may be that of the job before."""

    @property
    def expects_another_store(self) -> bool:
        """Whether the node that serves the store has said that it is leaving, and is to be replaced."""

    def on_connected(self, address: str, is_host: bool) -> None: ...

    def on_store_left(self) -> None: ...

    def on_messages(self, events: Sequence[list[Any]]) -> None: ...

    def on_cut_off(self, why: str) -> None: ...

    def on_fenced(self) -> None: ...

    def on_back(self) -> None: ...

    def on_stranded(self, why: str) -> None: ...

    def on_lease(self, guardian_kills_at: float | None) -> None: ...


class Membership:
    def __init__(
        self, run: Run, rendezvous: Rendezvous, processes: Processes, journal: Journal, listener: MembershipListener
    ) -> None:
        self.id = _new_id()
        self.is_cut_off = False
        self.store_has_gone = False
        self.own_name_is_reachable = True
        #: This node serves the store behind a proxy, which may pass on no other port.
        self.is_proxied = False
        #: Where the store is. That is not the endpoint if a file names it, or if another job has the port.
        self.store_host, self._store_port = rendezvous.host, rendezvous.port
        self._run = run
        self._rendezvous = rendezvous
        self._processes = processes
        self._journal = journal
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._timeout = run.plan.settings.node_timeout
        self._store_timeout = rendezvous.store_timeout
        self._python = python_for(rendezvous.store)
        self._helper: StoreHelper | None = None
        self._starting: asyncio.Task[None] | None = None
        #: None until the store has first been reached.
        self._lease: Lease | None = None
        self._began_at = self._due = time.monotonic()
        self._next_renewal = self._keep_trying_until = 0.0
        self._is_host = self.is_connected = self._was_member = self._over = False
        self._obstacle, self._reported = "no answer", False

    def start(self) -> None:
        self._spawn()
        self._tick()

    def send(self, to: str, text: str) -> None:
        self._request("send", to, text)

    def publish(self, text: str) -> None:
        self._request("publish", text)

    async def leave(self) -> None:
        """Leave the store, so that no node has to wait for this one's lease to expire."""
        self._over = True
        if self._helper and self.is_connected and not self.is_cut_off:
            self._request("leave")
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._helper.ended.wait(), _LEAVE_TIMEOUT)
        self._close_helper()

    def _request(self, *words: object) -> None:
        if self._helper:
            self._helper.request(*words)

    def _spawn(self) -> None:
        if not (self._over or self._helper or self._starting):
            self._starting = asyncio.ensure_future(self._start_helper())

    async def _start_helper(self) -> None:
        async def start() -> StoreHelper:
            return StoreHelper(
                self._python, self._helper_config(), self._processes, self._run.file_limit, self._on_events
            )

        try:
            self._helper = await retrying(start)
        except (SpawnError, OSError) as error:
            self._give_up(f"cannot start the store's helper process: {error}")
        else:
            self._journal.record(j.StoreHelperStarted(pid=self._helper.pid))
        self._starting = None

    def _helper_config(self) -> dict[str, object]:
        rendezvous, settings = self._rendezvous, self._run.plan.settings
        return {
            "store": rendezvous.store,
            "backend": settings.rdzv_backend,
            "host": self.store_host,
            "port": self._store_port,
            "file": rendezvous.file,
            "local_addr": settings.local_addr,
            "is_host": rendezvous.is_host,
            "options": dict(rendezvous.options),
            "run_id": self._run.plan.meeting.run_id,
            "id": self.id,
            "timeout": self._timeout,
            "resume": self._lease is not None,
            "was_member": self._was_member,
        }

    def _close_helper(self) -> None:
        if self._helper:
            self._helper.close()
        if self._starting:
            self._starting.cancel()
        self._helper, self._starting, self.is_connected = None, None, False

    def _on_events(self, events: list[list[Any]]) -> None:
        helper, news = self._helper, []
        self.check_lease()
        for event in events:
            if self._over or self._helper is not helper:
                break
            if event[0] in ("board", "mail", "lead", "gone"):
                news.append(event)
                continue
            # Deliver these first: they may hold the job's ending, and the next event may close the helper.
            self._listener.on_messages(news)
            news = []
            self._on_event(event)
        if not self._over and self._helper is helper:
            self._listener.on_messages(news)

    def _on_event(self, event: list[Any]) -> None:
        match event:
            case ["host_name", is_reachable]:
                self.own_name_is_reachable = is_reachable
            case ["located", host, port]:
                self.store_host, self._store_port, self.is_proxied = host, port, False
            case ["proxied"]:
                self.is_proxied = True
            case ["connected", address, is_host]:
                now = time.monotonic()
                self._lease = self._lease if self._lease and self._was_member else Lease(self._timeout, now)
                self._is_host, self.is_connected, self._was_member = is_host, True, True
                self._listener.on_connected(address, is_host)
                self._request("renew", now)
            case ["renewed", sent_at] if self._lease:
                self._lease.renew(sent_at)
                self._obstacle, self._keep_trying_until = "no answer", 0.0
                if self.is_cut_off and time.monotonic() < self._lease.stop_at:
                    self.is_cut_off = False
                    self._listener.on_back()
                self.check_lease()
            case ["expired" | "refused" | "broken" | "ended", *_] if self._is_left_behind:
                self._await_next_store()
            case ["expired", _] if not self._listener.has_joined:
                self._start_over(_new_id())
            case ["expired", _]:
                self._keep_trying_until = time.monotonic() + _IMPORT_TORCH_TIMEOUT
                self._cut_off("the other nodes have given this one up for lost")
                self._listener.on_fenced()
                self._rejoin()
            case ["reached"]:
                self._keep_trying_until = time.monotonic() + _IMPORT_TORCH_TIMEOUT
            case ["waiting", obstacle]:
                self._obstacle = obstacle
            case ["no_start", why]:
                self._give_up(why)
            case ["refused", why]:
                self.store_has_gone = self._lease is not None
                self._give_up(f"the store at {self._rendezvous.endpoint}: {why}")
            case ["broken", why] if self._is_host:
                self._give_up(f"the store, which this node serves, has failed: {why}")
            case ["ended"] if self._is_host:
                self._give_up("the process that served the store on this node was killed")
            case ["broken", *_] | ["ended"] if self.is_connected and not self._listener.has_joined:
                self._start_over(self.id)
            case ["broken", *_] | ["ended"]:
                # A new helper continues under the same id, so a healthy job goes on.
                self._obstacle = event[1] if event[1:] else "its helper process ended"
                was_connected = self.is_connected
                self._close_helper()
                self._loop.call_later(0 if was_connected else _RESPAWN_PAUSE, self._spawn)

    def _tick(self) -> None:
        now = time.monotonic()
        self.check_lease()
        if self._over:
            return
        interval = renewal_interval(self._timeout)
        if self.is_connected and now >= self._next_renewal and not self._is_host:
            self._next_renewal = now + interval * 0.9
            self._request("renew", now)
        limits = (self._lease.stop_at, self._lease.kill_at) if self._lease else ()
        self._due = min([now + interval, *(at + 0.002 for at in limits if at > now)])
        self._loop.call_later(self._due - now, self._tick)

    def check_lease(self) -> None:
        now, lease = time.monotonic(), self._lease
        if self._over or self._is_host:
            return
        if lease is None:
            self._await_store(now - self._began_at)
            return
        if now - self._due > 2 * renewal_interval(self._timeout):
            lease.extend_once(now)
        silence = f"the store at {self._rendezvous.endpoint} has been out of reach ({self._obstacle})"
        due = lease.due(now, self._listener.could_be_replaced, self._keep_trying_until)
        if due.stop and self._is_left_behind:
            self._await_next_store()
            return
        if due.stop and not self._listener.has_joined:
            self._start_over(_new_id())
            return
        if due.stop:
            self._cut_off(silence)
        if due.fence:
            self._listener.on_fenced()
        if due.give_up:
            self._give_up(f"{silence}; the node that serves it is lost, or this one is cut off")
        elif due.rejoin and self._was_member:
            self._rejoin()
        self._listener.on_lease(lease.guardian_kills_at if self._listener.could_be_replaced else None)

    @property
    def _is_left_behind(self) -> bool:
        return self._listener.expects_another_store and not self._is_host

    def _await_next_store(self) -> None:
        self._store_timeout, self._reported, self.is_cut_off = self._rendezvous.rejoin_timeout, True, False
        self._start_over(_new_id())
        why = "the node that served it has left, and its replacement will serve it"
        self._journal.record(j.StoreAwaited(endpoint=self._rendezvous.endpoint, reason=why))
        self._listener.on_store_left()

    def _await_store(self, waited: float) -> None:
        timeout = self._store_timeout
        if self._obstacle == "no answer":
            # The helper is still importing torch, which torchrun does before its timeouts begin.
            timeout += _IMPORT_TORCH_TIMEOUT
        if waited >= timeout:
            self._give_up(f"no store at {self._rendezvous.endpoint} after {timeout:g} s ({self._obstacle})")
        elif waited >= _REPORT_AFTER and not self._reported and self._obstacle != "no answer":
            self._reported = True
            self._journal.record(j.StoreAwaited(endpoint=self._rendezvous.endpoint, reason=self._obstacle))

    def _cut_off(self, why: str) -> None:
        if not self.is_cut_off:
            self.is_cut_off = True
            self._listener.on_cut_off(why)

    def _rejoin(self) -> None:
        self._close_helper()
        self.id, self._was_member = _new_id(), False
        self._spawn()

    def _start_over(self, node_id: str) -> None:
        """Wait for a store as at the start, and perhaps serve it."""
        self._close_helper()
        self.id, self._lease, self._was_member = node_id, None, False
        self.store_host, self._store_port = self._rendezvous.host, self._rendezvous.port
        self._began_at, self._obstacle = time.monotonic(), "no answer"
        self._spawn()

    def _give_up(self, why: str) -> None:
        self._over = True
        self._close_helper()
        self._listener.on_lease(None)
        self._listener.on_stranded(why)


def _new_id() -> str:
    return "1" + os.urandom(7).hex()
