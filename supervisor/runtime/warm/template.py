"""One template process, and the requests that it serves."""

import asyncio
import contextlib
import json
import os
import signal
import socket
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from ...inside.channel import PROBE_VARIABLE, TEMPLATE_VARIABLE
from ...plan.settings import Settings
from ...system import procfs
from ...system.linux import scratch_file
from ...system.spawn import Launch, Lifeline, SpawnError
from ..journal import Journal
from ..output.routing import Router
from ..processes import Processes, Tree
from .cache import ImportCache
from .eligibility import Cold, PythonCommand

# The template is given the rank's own command line. If this Python did not load our sitecustomize
# it would simply run the script, so a first step makes sure that it does.
_CHECK_THEN_START = f"""\
import os, sys
if "_rankwarden_probe.probe" in sys.modules:
    os.environ["{TEMPLATE_VARIABLE}"] = sys.argv[1]
    os.execv(sys.executable, sys.argv[2:])
"""
_MOST_DEATHS = 3
#: For one that has finished its imports. Forking takes milliseconds.
_ANSWER_LIMIT = 30.0


class Template:
    def __init__(
        self,
        command: PythonCommand,
        launch: Launch,
        varying: Collection[str],
        preload: Sequence[str],
        settings: Settings,
        processes: Processes,
        router: Router,
        journal: Journal,
    ) -> None:
        #: Set once it has given up for good.
        self.cold: Cold | None = None
        self._command = command
        self._env = {name: value for name, value in launch.env.items() if name != PROBE_VARIABLE}
        self._launch = replace(launch, env=self._env, cpus=None, shielded=False, stop_signal=None)
        self._processes = processes
        self._router = router
        self._journal = journal
        self._is_reused = settings.max_restarts > 0 or settings.loader_start == "pool"
        self._cache = ImportCache((command.head, os.path.abspath(launch.cwd or ".")), journal.disk.writer)
        self._config = {
            "argv": command.head,
            "script": command.script,
            "module": command.module,
            "preload": list(preload),
            "varying": sorted(varying),
            "insist": settings.start == "warm",
            "cache": str(self._cache.path),
        }
        self._loop = asyncio.get_running_loop()
        self._socket: socket.socket | None = None
        self._tree: Tree | None = None
        self._ready = False
        self._was_ever_ready = False
        self._deaths = 0
        self._noted: set[str] = set()

    def warm_up(self) -> None:
        if self._socket is None and self.cold is None:
            self._start()

    async def fork(self, launch: Launch, tag: int, descriptors: Sequence[int], pool_worker: bool = False) -> "Newborn":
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
            "pool_worker": pool_worker,
        }
        newborn = Newborn()
        try:
            with newborn.far_end:
                await self._send(b"fork", request, [newborn.far_end.fileno(), newborn.lifeline.far_end, *descriptors])
            await self._await_birth(newborn)
        except BaseException:
            newborn.disown()
            raise
        finally:
            os.close(newborn.lifeline.far_end)
        return newborn

    async def _await_birth(self, newborn: "Newborn") -> None:
        arrival = asyncio.ensure_future(newborn.arrive())
        try:
            while not (await asyncio.wait([arrival], timeout=_ANSWER_LIMIT))[0]:
                if self._ready and self._tree:
                    self._processes.kill(self._tree)
                    raise Cold("the template did not answer")
        finally:
            arrival.cancel()
        if not arrival.result():
            self._listen()
            raise self.cold or Cold("the template died")

    def learn(self, names: Sequence[str]) -> None:
        if (new := self._cache.learn(names)) and self._is_reused and self._socket:
            self._ready = False
            with contextlib.suppress(OSError):
                _send_now(self._socket, b"learn", new, [])

    def distrust(self, library: str, reason: str) -> None:
        """A process has found that it differs from a cold one. That must not happen again, in this run or the next."""
        self._cache.reject(
            "torch.*" if "." in library else library if library in ("numpy", "torch") else "torch", reason
        )
        self.close(Cold(reason, quiet=True))

    def close(self, reason: Cold) -> None:
        self.cold = self.cold or reason
        if self._tree:
            self._processes.kill(self._tree)

    async def _send(self, kind: bytes, body: object, descriptors: Sequence[int]) -> None:
        while True:
            if self._socket is None and self.cold is None:
                self._start()
            if self.cold or self._socket is None:
                raise self.cold or Cold("the template died")
            if self._tree and self._tree.status is None:
                os.kill(self._tree.pid, signal.SIGCONT)
            try:
                return _send_now(self._socket, kind, body, descriptors)
            except BlockingIOError:
                await asyncio.sleep(0.05)
            except OSError:
                self._listen()
                raise self.cold or Cold("the template died") from None

    def _start(self) -> None:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        config = json.dumps(self._config | {"socket": theirs.fileno()})
        argv = [self._command.head[0], "-c", _CHECK_THEN_START, config, *self._command.head]
        streams = [self._router.open_for_helper("template", descriptor) for descriptor in (1, 2)]

        def on_exit(status: int) -> None:
            self._listen()
            self._hang_up()
            self._processes.kill(tree)
            self._on_death(status)

        def on_empty() -> None:
            for stream in streams:
                stream.close()

        tree = Tree(on_exit, on_empty, whole=True)
        try:
            launch = replace(self._launch, argv=argv, inherits=(theirs.fileno(),))
            self._processes.start(tree, launch, streams[0].process_end, streams[1].process_end)
        except SpawnError as error:
            self.cold = Cold(str(error), quiet=True)
            ours.close()
        else:
            self._tree, self._socket, self._ready = tree, ours, False
            ours.setblocking(False)
            self._loop.add_reader(ours.fileno(), self._listen)
            self._journal.record("template_started", pid=tree.pid)
        finally:
            theirs.close()
            for stream in streams:
                stream.started()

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
        if "fingerprint" in message:
            self._cache.open(message["fingerprint"], message["rejected"])
        if "refusal" in message:
            self.cold = Cold(message["refusal"], message["quiet"])
        elif self._ready:
            self._was_ever_ready = True
            self._journal.record("template_ready", modules=message["modules"])
            for part in message["rejected"].keys() - self._noted:
                self._noted.add(part)
                self._journal.record("not_preloaded", library=part, reason=message["rejected"][part])

    def _hang_up(self) -> None:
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
        else:
            self._journal.record("template_replaced", status=status)
            self._start()


class Newborn:
    """A fork that runs nothing of the user's until it is released."""

    def __init__(self) -> None:
        self.pid = 0
        self.lifeline = Lifeline()
        self._line, self.far_end = socket.socketpair()
        self._line.setblocking(False)

    async def arrive(self) -> bool:
        with contextlib.suppress(OSError):
            self.pid = int(await asyncio.get_running_loop().sock_recv(self._line, 32) or 0)
        return bool(self.pid)

    def release(self) -> bool:
        """False if it has died meanwhile. Register it with no pause after this, or its exit could be missed."""
        seen = procfs.sight(self.pid)
        try:
            alive = bool(seen and seen.parent == os.getpid() and self._line.send(b"."))
        except OSError:
            alive = False
        self._line.close()
        if not alive:
            self.lifeline.close()
        return alive

    def disown(self) -> None:
        self._line.close()
        self.lifeline.close()


def _send_now(connection: socket.socket, kind: bytes, body: object, descriptors: Sequence[int]) -> None:
    """The body goes in a file, since an environment can be larger than a message."""
    with open(scratch_file(), "w+") as file:
        json.dump(body, file)
        file.seek(0)
        socket.send_fds(connection, [kind], [file.fileno(), *descriptors])
