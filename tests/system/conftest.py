import contextlib
import functools
import os
import re
import shutil

import pytest

from harness import require, require_root
from nodes import Network, Nodes, etcd_server
from rankwarden.system.ports import Port
from sandbox import Slurm, Systemd, unpacked_slurm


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


@pytest.fixture
def boot_slurm(lab):
    """Yields a function that boots a cluster. Its keywords are the SANDBOX_ variables of `slurm-sandbox`."""
    require_root()
    require(shutil.which("sbatch") and shutil.which("munge"), "slurmctld, slurmd, slurm-client and munge")
    booted = []
    del lab.env["GLOO_SOCKET_IFNAME"]

    def boot(nodes=2, **settings):
        settings = {"nodes": nodes, "kill_wait": 8} | settings
        variables = {f"SANDBOX_{name.upper()}": str(value) for name, value in settings.items()}
        booted.append(Slurm(lab, "slurm-sandbox", **variables))
        return booted[0]

    yield boot
    for slurm in booted:
        # Without -ww, ps cuts its lines at COLUMNS, which pytest's workers set.
        left = slurm("ps -ww -eo args").splitlines()
        print(slurm("scontrol --oneliner show jobs; tail -n 40 $(dirname $SLURM_CONF)/slurmctld.log"))
        slurm.close()
        print(*(f"--- {path.name}\n{path.read_text()}" for path in sorted(lab.folder.glob("slurm*.out"))))
        assert not [line for line in left if re.search(r"rankwarden (run|up|slurm)|\.py\b|stores.helper", line)]


@pytest.fixture(params=os.environ.get("TEST_SLURM_SUITES", "installed trixie").split())
def boot_each_slurm(request, boot_slurm):
    """As `boot_slurm`, once with the installed Slurm and once with that of a newer Debian."""
    return functools.partial(boot_slurm, slurm="" if request.param == "installed" else unpacked_slurm(request.param))
