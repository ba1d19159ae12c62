"""One template process, and the requests that it serves."""

import asyncio
import contextlib
import json
import os
import signal
import socket
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from ...core.records import journal as j
from ...inside.channel import PROBE_VARIABLE, TEMPLATE_VARIABLE, WATCH_VARIABLE
from ...system.spawn import Launch, SpawnError
from ..journal import Journal
from ..output.routing import Router
from ..output.stream import Stream
from ..processes.children import Processes, Tree
from .cache import ImportCache
from .eligibility import ARGUMENTS, Cold, PythonCommand
from .fork import Fork, file_of, send_with_file

# The template is given the rank's own command line. If this Python did not load our sitecustomize
# it would simply run the script, so a first step makes sure that it does.
_CHECK_THEN_START = f"""\
import os, sys
if "_rankwarden_probe.probe" in sys.modules:
    os.environ["{TEMPLATE_VARIABLE}"] = sys.argv[1]
    os.execv(sys.executable, sys.argv[2:])
"""
_MOST_DEATHS = 3
#: For a template that has finished its imports. Forking takes milliseconds.
_ANSWER_LIMIT = 30.0
_MOST_REPORTS, _MOST_FORKED_AHEAD = 128, 16
#: Reports go to the template at the first step, or this long after the last one, so as not to slow start-up.
_SEND_DELAY = 3.0

Becomes = Literal["member", "pool_worker", "store_server"]


class Request(Struct, frozen=True, kw_only=True):
    """What a template is for."""

    command: PythonCommand
    varying: Collection[str]
    preload: Sequence[str]
    #: Fork even if there is nothing to load.
    insist: bool
    #: It may load more than the script's leading imports.
    may_hide: bool


class Template:
    def __init__(
        self,
        request: Request,
        launch: Launch,
        cache: ImportCache,
        processes: Processes,
        router: Router,
        journal: Journal,
    ) -> None:
        #: Set once it cannot be used any more.
        self.cold: Cold | None = None
        #: Set while it has nothing to load. It starts again when a cold process has reported more.
        self.idle: Cold | None = None
        self._request = request
        self._env = {name: value for name, value in launch.env.items() if name != PROBE_VARIABLE}
        self._launch = replace(launch, env=self._env, cpus=None, shielded=False, stop_signal=None)
        self._processes = processes
        self._router = router
        self._journal = journal
        self._cache = cache
        self._config = {
            "argv": launch.argv,
            "head": len(request.command.head),
            "script": request.command.script,
            "module": request.command.module,
            "preload": list(request.preload),
            "varying": sorted(request.varying),
            "arguments_vary": ARGUMENTS in request.varying,
            "insist": request.insist,
            "may_hide": request.may_hide,
            "cache": str(self._cache.folder),
        }
        self._reports: dict[object, bytes] = {}
        #: How many reports have come, and how many of those the template has been sent.
        self._reported = self._sent = 0
        self._send_timer: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        self._socket: socket.socket | None = None
        self._tree: Tree | None = None
        self._ready = False
        self._was_ever_ready = False
        self._forked_ahead: list[Fork] = []
        self._deaths = 0
        self._reported_left_out: set[str] = set()

    @property
    def can_fork_at_once(self) -> bool:
        return self._ready and self._socket is not None and not self.cold

    def try_to_start(self) -> None:
        """After a shortage it is left stopped, and the next fork starts it."""
        if self._socket is None and not (self.cold or self.idle):
            with contextlib.suppress(OSError, SpawnError):
                self._start()

    async def fork(
        self, launch: Launch, attempt: int, tag: int, descriptors: Sequence[int], becomes: Becomes = "member"
    ) -> Fork:
        """`descriptors` are its stdout, its stderr and any more. Raises Cold if the template cannot do it."""
        changed: dict[str, str | None] = {
            name: value for name, value in launch.env.items() if self._env.get(name) != value
        }
        request = {
            "argv": launch.argv,
            "env": changed | dict.fromkeys(self._env.keys() - launch.env.keys()),
            "cpus": sorted(launch.cpus or ()),
            "shielded": launch.shielded,
            "stop_signal": launch.stop_signal,
            "tag": tag,
            "becomes": becomes,
        }
        if becomes == "member" or self._socket is None:
            self.send_reports()
        if self._forked_ahead and becomes == "member":
            self._wake()
            # A spare fork exits instead of answering if a file has changed since it was made.
            with contextlib.suppress(Cold):
                return await self._instruct(self._forked_ahead.pop(0), request, descriptors)
        return await self._instruct(Fork(), request, descriptors, order=b"fork %d" % attempt)

    def fork_ahead(self, count: int, attempt: int) -> None:
        """For a restart, while the last attempt's processes are still ending."""
        self.send_reports()
        if self._socket is None or self.cold:
            return
        with contextlib.suppress(OSError), contextlib.ExitStack() as closing:
            far_ends = []
            while len(self._forked_ahead) < min(count, _MOST_FORKED_AHEAD):
                self._forked_ahead.append(fork := Fork())
                far_ends.append(closing.enter_context(fork.far_end).fileno())
            if far_ends:
                socket.send_fds(self._socket, [b"ahead %d" % attempt], far_ends)

    async def _instruct(
        self, fork: Fork, request: Mapping[str, object], descriptors: Sequence[int], order: bytes = b""
    ) -> Fork:
        try:
            fork.instruct(request, descriptors)
            if order:
                with fork.far_end:
                    await self._send(order, fork.far_end.fileno())
            await self._await_fork(fork)
        except BaseException:
            fork.discard()
            raise
        return fork

    async def _await_fork(self, fork: Fork) -> None:
        arrival = asyncio.ensure_future(fork.await_pid())
        try:
            while not (await asyncio.wait([arrival], timeout=_ANSWER_LIMIT))[0]:
                if self._ready and self._tree:
                    self._processes.kill(self._tree)
                    raise Cold("the template did not answer")
        finally:
            arrival.cancel()
        if not arrival.result():
            self._listen()
            raise self._reason_for_cold()

    def _wake(self) -> None:
        if self._tree and self._tree.status is None:
            os.kill(self._tree.pid, signal.SIGCONT)

    def _drop_forked_ahead(self) -> None:
        while self._forked_ahead:
            self._forked_ahead.pop().discard()

    def _reason_for_cold(self) -> Cold:
        return self.cold or self.idle or Cold("the template died")

    def watched(self, launch: Launch) -> Launch:
        """The launch of a cold process, changed so that it reports its imports for later warm starts."""
        if self.cold or not self._request.may_hide:
            return launch
        wanted = " ".join(name.partition(".")[0] for name in self._request.preload)
        return replace(launch, env={**launch.env, WATCH_VARIABLE: wanted})

    def take_report(self, process: object, report: bytes) -> None:
        """It replaces that process's earlier reports."""
        self._reports[process] = next((each for each in self._reports.values() if each == report), report)
        if len(self._reports) > _MOST_REPORTS:
            del self._reports[next(iter(self._reports))]
        self._reported += 1
        if self._send_timer:
            self._send_timer.cancel()
        self._send_timer = self._loop.call_later(_SEND_DELAY, self.send_reports)

    def send_reports(self) -> None:
        """Have the template load what the processes have reported."""
        if self.cold or self._sent == self._reported:
            return
        self._cache.keep(self._reports.values())
        self._drop_forked_ahead()
        if self._socket is None:
            self.idle = None
            self.try_to_start()
            return
        with contextlib.suppress(OSError):
            send_with_file(self._socket, b"%d" % self._reported, self._all_reports())
            self._sent, self._ready = self._reported, False

    def _all_reports(self) -> bytes:
        return b"".join(dict.fromkeys(self._reports.values()))

    def close(self, reason: Cold) -> None:
        self.cold = self.cold or reason
        self._cache.keep(self._reports.values())
        if self._tree:
            self._processes.kill(self._tree)

    async def _send(self, order: bytes, descriptor: int) -> None:
        while True:
            if self._socket is None and not (self.cold or self.idle):
                self._start()
            if self.cold or self._socket is None:
                raise self._reason_for_cold()
            self._wake()
            try:
                socket.send_fds(self._socket, [order], [descriptor])
                return
            except BlockingIOError:
                await asyncio.sleep(0.05)
            except OSError:
                self._listen()
                raise self._reason_for_cold() from None

    def _start(self) -> None:
        """Raises only for a shortage."""
        streams: list[Stream] = []

        def on_exit(status: int) -> None:
            self._listen()
            self._processes.kill(tree)
            if tree is self._tree:
                if tree.refusal:
                    self.cold = Cold(str(tree.refusal), quiet=True)
                self._disconnect()
                self._on_death(status)

        def close_streams() -> None:
            for stream in streams:
                stream.close()

        tree = Tree(on_exit, close_streams, whole=True)
        with contextlib.ExitStack() as always, contextlib.ExitStack() as on_error:
            on_error.callback(close_streams)
            ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            always.enter_context(theirs)
            on_error.enter_context(ours)
            always.callback(os.close, notes := file_of(self._all_reports()))
            streams.extend(self._router.open_for_helper("template", descriptor) for descriptor in (1, 2))
            config = json.dumps(self._config | {"socket": theirs.fileno(), "notes": notes, "taught": self._reported})
            argv = [self._launch.argv[0], "-c", _CHECK_THEN_START, config, *self._launch.argv]
            launch = replace(self._launch, argv=argv, inherits=(theirs.fileno(), notes))
            self._processes.start(tree, launch, streams[0].process_end, streams[1].process_end)
            on_error.pop_all()
        for stream in streams:
            stream.close_process_end()
            stream.start_reading()
        self._tree, self._socket, self._ready, self._sent = tree, ours, False, self._reported
        ours.setblocking(False)
        self._loop.add_reader(ours.fileno(), self._listen)
        self._journal.record(j.TemplateStarted(pid=tree.pid))

    def _listen(self) -> None:
        while self._socket:
            try:
                data = self._socket.recv(2**16)
            except BlockingIOError:
                return
            except ConnectionResetError:
                continue
            if not data:
                self._loop.remove_reader(self._socket.fileno())
                return
            self._take(json.loads(data))

    def _take(self, message: Mapping[str, Any]) -> None:
        self._ready = message.get("ready", False)
        if "refusal" in message:
            self.cold = Cold(message["refusal"])
        elif "idle" in message:
            # The user is told only once a process has imported something that was worth preloading.
            self.idle, self._sent, self._tree = Cold(message["idle"], quiet=True), message["taught"], None
            self._disconnect()
        elif self._ready:
            self._was_ever_ready = True
            self._journal.record(j.TemplateReady(modules=message["modules"]))
            for part in message["left_out"].keys() - self._reported_left_out:
                self._reported_left_out.add(part)
                self._journal.record(j.NotPreloaded(library=part, reason=message["left_out"][part]))

    def _disconnect(self) -> None:
        self._drop_forked_ahead()
        if self._socket:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()
        self._socket = None

    def _on_death(self, status: int) -> None:
        if self.cold:
            return
        self._deaths += 1
        if status == 0:
            self.cold = Cold("this Python does not load the probe, which needs 3.9 or later")
        elif self._deaths >= _MOST_DEATHS or not (self._was_ever_ready or status == -signal.SIGKILL):
            self.cold = Cold(f"the template died, with status {status}")
            self._cache.forget()
        else:
            self._journal.record(j.TemplateReplaced(status=status))
            self.try_to_start()
