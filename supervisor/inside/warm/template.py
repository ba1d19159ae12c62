"""The template's life: decide what to import, import it, and fork on request.

It is started on the rank's own command line, and all of this happens inside `sitecustomize`. A
forked rank simply returns from there, and Python goes on to run the script as it always does.
So `__main__`, tracebacks and the interpreter's exit are the real ones.
"""

from __future__ import annotations

import contextlib
import gc
import hashlib
import itertools
import json
import os
import select
import signal
import socket
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

from .. import channel, probe
from ..pool import worker
from . import libraries, newborn
from .hiding import Hidden
from .preload import Preloaded, Unfit
from .scan import ANYTHING, Scan

_MOST_DESCRIPTORS = 8


class Template:
    def __init__(self) -> None:
        self._environment = dict(os.environ)
        self._config: dict[str, Any] = json.loads(os.environ.pop(channel.TEMPLATE_VARIABLE))
        self._socket = socket.socket(fileno=self._config["socket"])
        self._supervisor = os.getppid()
        self._whole_path = list(sys.path)
        self._library_path = [each for each in sys.path if libraries.is_installed(each) or libraries.is_standard(each)]
        script = self._config["script"]
        self._script_folder = os.path.dirname(os.path.realpath(script)) if script else os.getcwd()
        self._scan = self._read_script()
        self._fingerprint = self._take_fingerprint()
        self._rejected: dict[str, str] = self._config.setdefault("rejected", {})
        self._preloaded = Preloaded()
        self._hidden = Hidden(self._preloaded)

    def serve(self) -> None:
        """Returns only in a fork that is to run the script."""
        learned = self._recall()
        self._refuse_if_unsafe()
        newborn.retitle(["rankwarden-template", self._config["argv"][0]])
        probe.install()
        # Collections during the imports would find nothing, and afterwards would unshare every page.
        gc.disable()
        self._load([*self._first_choice(), *learned])
        while True:
            select.select([self._socket], [], [])
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            self._start_over_if_stale()
            kind, descriptors, _, _ = socket.recv_fds(self._socket, 16, _MOST_DESCRIPTORS)
            if not kind:
                os._exit(0)
            with open(descriptors[0], "rb") as body:
                request = json.load(body)
            if kind == b"learn":
                self._load([name for name in request if libraries.top(name) in libraries.SAFE])
            elif os.fork() == 0:
                self._become(request, descriptors[1:])
                return
            for descriptor in descriptors[1:]:
                os.close(descriptor)

    def _become(self, request: dict[str, Any], descriptors: Sequence[int]) -> None:
        self._socket.close()
        newborn.be_adopted(request, descriptors, self._supervisor)
        newborn.refresh_state()
        self._hidden.install()
        gc.enable()
        argv = request["argv"]
        sys.argv[1:] = argv[len(self._config["argv"]) :]
        if hasattr(sys, "orig_argv"):
            sys.orig_argv[:] = argv
        if request["pool_worker"]:
            worker.main(descriptors[-1], self._hidden)
        probe.attach()
        newborn.take_signals(request["shielded"], request["stop_signal"])

    # What to import

    def _read_script(self) -> Scan:
        scan = Scan([self._script_folder, *self._whole_path])
        scan.run(self._config["script"], self._config["module"])
        return scan

    def _first_choice(self) -> list[str]:
        imports, asked = self._scan.imports, self._config["preload"]
        uses_torch = not imports.isdisjoint(libraries.BUILT_ON_TORCH) or any(
            libraries.top(each) in libraries.HEAVY for each in asked
        )
        chosen = [name for name in libraries.SAFE if name in imports or (uses_torch and name in ("numpy", "torch"))]
        installed = [name for name in chosen if self._is_there(name)]
        if "torch" in installed and self._scan.needs_dynamo:
            installed.insert(installed.index("torch") + 1, libraries.DYNAMO)
        return [*installed, *asked]

    def _is_there(self, name: str) -> bool:
        return any(os.path.isdir(os.path.join(folder, name)) for folder in self._library_path)

    def _take_fingerprint(self) -> str:
        """What is learned holds until the packages, the variables that they read, or the script's needs change."""
        folders = [(each, os.stat(each).st_mtime_ns) for each in self._library_path if os.path.isdir(each)]
        scan = self._scan
        before = {library: sorted(writes) for library, writes in scan.writes_before.items()}
        settings = [self._config[key] for key in ("preload", "varying", "insist")]
        variables = {name: value for name, value in self._environment.items() if libraries.is_read_at_start(name)}
        facts = [
            sys.version,
            folders,
            variables,
            sorted(scan.imports),
            sorted(scan.writes),
            before,
            scan.needs_dynamo,
            settings,
        ]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()

    def _recall(self) -> list[str]:
        try:
            with open(self._config["cache"], "rb") as file:
                cache = json.load(file)
            if cache["fingerprint"] == self._fingerprint:
                self._rejected.update({str(name): str(why) for name, why in cache["rejected"].items()})
                return [name for name in cache["learned"] if libraries.top(name) in libraries.SAFE]
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            pass
        return []

    def _load(self, names: Iterable[str]) -> None:
        sys.path[:] = self._library_path
        for (root, _), group in itertools.groupby(names, lambda name: (libraries.top(name), "." in name)):
            # A library's further parts stand or fall together, apart from the library itself.
            missing = [name for name in group if name not in sys.modules]
            for part, modules in (
                (root, [root] * (root not in sys.modules)),
                (f"{root}.*", [each for each in missing if each != root]),
            ):
                if missing and modules and not {root, part} & self._rejected.keys():
                    try:
                        self._check_reads(part, self._preloaded.load(modules))
                    except Unfit as unfit:
                        self._rejected[part] = str(unfit)
                        self._start_over()
        sys.path[:] = self._whole_path
        self._refuse_if_shadowed()
        self._hidden = Hidden(self._preloaded)
        gc.freeze()
        self._tell(ready=True, modules=len(sys.modules), fingerprint=self._fingerprint, rejected=self._rejected)

    # When not to

    def _writes_before(self, part: str) -> Mapping[str, str]:
        scan = self._scan
        if self._config["insist"]:
            return {}
        if part in scan.writes_before:
            return scan.writes_before[part]
        # It is imported at some later time. A change that we cannot name is caught when it is made.
        return {name: place for name, place in scan.writes.items() if name != ANYTHING or part == "torch"}

    def _check_reads(self, part: str, reads: Iterable[str]) -> None:
        writes = self._writes_before(part)
        if ANYTHING in writes:
            raise Unfit(f"{writes[ANYTHING]} may change the environment before it is imported")
        for name in reads:
            if name in self._config["varying"]:
                raise Unfit(f"it reads {name} when it is imported, and that differs between processes")
            if name in writes:
                raise Unfit(f"it reads {name} when it is imported, and {writes[name]} sets that")

    def _refuse_if_unsafe(self) -> None:
        choice = self._first_choice()
        if not (set(choice) & set(libraries.HEAVY) or self._config["preload"] or self._config["insist"]):
            self._refuse("the script imports no heavy library", quiet=True)
        if sys.gettrace() or sys.getprofile():
            self._refuse("a tracer is installed as Python starts")
        for name in filter(libraries.is_read_at_start, self._config["varying"]):
            self._refuse(f"{name} differs between processes, and is read as they start")
        for library in {"numpy", "torch"} & set(choice):
            if library in self._rejected:
                self._refuse(f"{library} cannot be preloaded: {self._rejected[library]}")
            for name, place in self._writes_before(library).items():
                if name == ANYTHING:
                    self._refuse(f"{place} may change the environment before {library} is imported")
                if libraries.is_read_natively(name):
                    self._refuse(f"{place} sets {name} before {library} is imported")

    def _refuse_if_shadowed(self) -> None:
        names = {
            libraries.top(name) for name in sys.modules if name not in sys.builtin_module_names
        } | self._preloaded.not_found
        for folder in [self._script_folder, *(each for each in self._whole_path if each not in self._library_path)]:
            with contextlib.suppress(OSError):
                for entry in os.listdir(folder):
                    name, path = entry.partition(".")[0], os.path.join(folder, entry)
                    is_module = entry.endswith((".py", ".so")) or os.path.exists(f"{path}/__init__.py")
                    loaded_from = getattr(sys.modules.get(name), "__file__", None) or ""
                    if (
                        name in names - {"sitecustomize", "usercustomize", "__main__"}
                        and is_module
                        and not loaded_from.startswith(path)
                    ):
                        self._refuse(f"{path} takes the place of a module that the libraries import")

    def _start_over_if_stale(self) -> None:
        """The script may have been edited since the last attempt, or a package installed."""
        if not self._scan.is_current:
            self._scan = self._read_script()
        if self._take_fingerprint() != self._fingerprint:
            self._rejected.clear()
            self._start_over()
        self._refuse_if_shadowed()

    def _start_over(self) -> NoReturn:
        """Nothing can be unimported. Requests wait in the socket meanwhile."""
        self._tell(ready=False)
        environment = {**self._environment, channel.TEMPLATE_VARIABLE: json.dumps(self._config)}
        os.execve(sys.executable, self._config["argv"], environment)

    def _refuse(self, reason: str, quiet: bool = False) -> NoReturn:
        self._tell(refusal=reason, quiet=quiet, fingerprint=self._fingerprint, rejected=self._rejected)
        os._exit(0)

    def _tell(self, **message: object) -> None:
        self._socket.send(json.dumps(message).encode())


def serve() -> None:
    # It ends when its socket closes. A signal that is sent to the whole job must not end it sooner.
    signal.pthread_sigmask(
        signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2]
    )
    Template().serve()
