"""The template's life: load what it may, and fork on request.

It is started on the rank's own command line, and all of this happens inside `sitecustomize`. A
forked rank simply returns from there, and Python goes on to run the script as it always does.
So `__main__`, tracebacks and the interpreter's exit are the real ones.

What these modules import for themselves is left out of `sys.modules`; see `importing.import_unlisted`.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import select
import sys
import time
from collections.abc import Iterator

from .. import channel, probe
from ..compat.cpython import c_socket
from ..compat.cpython.signals import c_signal
from . import after_fork, freezing, libraries, rank
from .history import ImportHistory
from .preloader import Preloader, StartOver

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

#: A fork that has waited for more seconds than this checks the installed files again.
_RECHECK_AFTER = 0.5
#: How often the template may start over with no fork in between.
_MOST_STARTS = 10
_BLOCKED = [c_signal.SIGTERM, c_signal.SIGINT, c_signal.SIGHUP, c_signal.SIGUSR1, c_signal.SIGUSR2]


class Template:
    def __init__(self) -> None:
        self._environment = dict(os.environ)
        self._config: dict[str, Any] = json.loads(os.environ.pop(channel.TEMPLATE_VARIABLE))
        self._socket = c_socket.socket(fileno=self._config["socket"])
        self._supervisor = os.getppid()
        self._cwd = os.getcwd()
        self._forks: list[int] = []
        self._history = ImportHistory(self._config["cache"], self._config["notes"])
        self._frozen = freezing.FrozenObjects()
        script = self._config["script"]
        self._script_folder = os.path.dirname(os.path.realpath(script)) if script else self._cwd

    def serve(self) -> None:
        """Returns only in a fork that is to run the script."""
        self._exit_if_unsafe()
        try:
            self._serve()
        except StartOver:
            self._start_over()

    def _serve(self) -> None:
        with self._with_script_path():
            self._preloader = Preloader(self._config, self._history)
            self._exit_if_useless()
            after_fork.set_process_title(["rankwarden-template", self._config["argv"][0]])
            probe.install()
            # Collections during the imports would find nothing, and afterwards would unshare every page.
            gc.disable()
            self._preloader.load_leading()
        self._learn()
        while True:
            with self._with_script_path():
                # The request stays in the socket, for the next template if this one has to start over.
                if not (kind := self._socket.recv(32, c_socket.MSG_PEEK)):
                    os._exit(0)
                self._preloader.check_files(kind)
            descriptors = after_fork.receive(self._socket)
            if kind.isdigit():
                self._config["taught"] = int(kind)
                self._history.read(descriptors[0])
                self._learn()
            elif fork := after_fork.fork():
                self._forks.append(fork)
                self._config["starts"] = 0
                for descriptor in descriptors:
                    os.close(descriptor)
            else:
                self._become_rank(descriptors)
                return
            self._reap(until_asked=True)

    def _reap(self, until_asked: bool) -> None:
        """Each fork forks again and exits, so that the supervisor adopts its forks."""
        with contextlib.suppress(ChildProcessError):
            while self._forks and not (until_asked and select.select([self._socket], [], [], 0)[0]):
                os.waitpid(self._forks.pop(), 0)

    def _learn(self) -> None:
        self._reap(until_asked=False)
        with self._with_script_path():
            self._preloader.learn()
        self._exit_if_useless()
        self._frozen.freeze(self._preloader.graph.modules)
        modules = len(sys.modules) + len(self._preloader.graph.modules)
        self._send(ready=True, modules=modules, left_out=self._preloader.left_out())

    def _become_rank(self, sockets: list[int]) -> None:
        self._socket.close()
        supervisor_socket = c_socket.socket(fileno=after_fork.fork_orphans(sockets, self._supervisor))
        self._frozen.unfreeze_main()
        made_at = time.monotonic()
        body, *descriptors = after_fork.receive(supervisor_socket) or os._exit(0)
        try:
            with self._with_script_path():
                self._preloader.check_files(None if time.monotonic() < made_at + _RECHECK_AFTER else b"later")
        except StartOver:
            os._exit(0)
        with open(body, "rb") as file:
            request = json.load(file)
        after_fork.apply_request(request, descriptors, supervisor_socket)
        argv = request["argv"]
        if hasattr(sys, "orig_argv"):
            sys.orig_argv[:] = argv
        if request["becomes"] == "store_server":
            rank.become_store_server(self._preloader, descriptors[-1])
        if request["becomes"] == "pool_worker":
            rank.become_pool_worker(self._preloader, self._frozen, descriptors[-1])
        sys.argv[1:] = argv[self._config["head"] :]
        probe.attach()
        rank.begin(self._preloader, self._frozen, self._config)
        after_fork.set_up_signals(request["shielded"], request["stop_signal"])

    @contextlib.contextmanager
    def _with_script_path(self) -> Iterator[None]:
        """Python puts the script's folder on the path only after `sitecustomize`."""
        folder = [] if getattr(sys.flags, "safe_path", False) else [self._script_folder]
        sys.path[:0] = folder
        yield
        for entry in folder:
            sys.path.remove(entry)

    def _exit_if_unsafe(self) -> None:
        if sys.gettrace() or sys.getprofile():
            self._send_and_exit(refusal="a tracer is installed as Python starts")
        for name in filter(libraries.is_read_at_start, self._config["varying"]):
            self._send_and_exit(refusal=f"{name} differs between processes, and is read as they start")

    def _exit_if_useless(self) -> None:
        if reason := self._preloader.why_useless():
            self._send_and_exit(idle=reason, taught=self._config["taught"])

    def _start_over(self) -> NoReturn:
        """Replace this process with a new template. Requests wait in the socket meanwhile."""
        self._config["starts"] = self._config.get("starts", 0) + 1
        if self._config["starts"] > _MOST_STARTS:
            self._send_and_exit(refusal="the script's files or libraries keep changing")
        self._send(ready=False)
        self._reap(until_asked=False)
        self._config["notes"] = self._history.write_for_exec()
        environment = {**self._environment, channel.TEMPLATE_VARIABLE: json.dumps(self._config)}
        os.chdir(self._cwd)
        os.execve(sys.executable, self._config["argv"], environment)

    def _send_and_exit(self, **message: object) -> NoReturn:
        self._send(**message)
        os._exit(0)

    def _send(self, **message: object) -> None:
        self._socket.send(json.dumps(message).encode())


def serve() -> None:
    # It ends when its socket closes. A signal that is sent to the whole job must not end it sooner.
    c_signal.pthread_sigmask(c_signal.SIG_BLOCK, _BLOCKED)
    Template().serve()
