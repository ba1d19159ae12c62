import contextlib
import shutil

import pytest

from harness import require, require_root
from nodes import Network, Nodes, etcd_server
from rankwarden.system.ports import Port
from sandbox import Systemd


@pytest.fixture(params=["c10d", "etcd"])
def meet(request, lab):
    """Yields a function that sets up the store on a given address and returns the job's Nodes."""
    with contextlib.ExitStack() as stack:

        def meet(host="127.0.0.1", prefix=()):
            if request.param == "etcd":
                return Nodes(lab, "etcd", stack.enter_context(etcd_server(lab.folder, host, prefix)), host)
            stack.callback((port := Port()).release)
            return Nodes(lab, "c10d", port.number, host)

        yield meet


@pytest.fixture
def nodes(meet):
    return meet()


@pytest.fixture
def network(lab):
    require_root()
    with contextlib.ExitStack() as stack:
        yield Network(stack, 3)


@pytest.fixture
def systemd(lab):
    require_root()
    require(shutil.which("systemd-run") and shutil.which("dbus-daemon"), "systemd and dbus-daemon")
    manager = Systemd(lab, "systemd-sandbox")
    yield manager
    manager.close()
