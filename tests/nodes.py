"""Jobs on several nodes, over a real store."""

import contextlib
import shutil
import signal
import subprocess

import psutil

from harness import require, wait_for
from rankwarden.system.ports import Port


@contextlib.contextmanager
def etcd_server(folder, host="127.0.0.1", prefix=(), scheme="http", flags=()):
    """Yields its port."""
    require(shutil.which("etcd"), "etcd (Debian's etcd-server)")
    client, peer = Port(), Port()
    url, peer_url = f"{scheme}://{bracketed(host)}:{client.number}", f"http://127.0.0.1:{peer.number}"
    command = [
        *prefix,
        "etcd",
        f"--data-dir={folder}/etcd-{client.number}",
        f"--listen-client-urls={url}",
        f"--advertise-client-urls={url}",
        f"--listen-peer-urls={peer_url}",
        f"--initial-advertise-peer-urls={peer_url}",
        f"--initial-cluster=default={peer_url}",
        "--heartbeat-interval=20",
        "--election-timeout=200",
        # On a busy disk an fsync can take seconds, and the nodes would rightly take that for an outage.
        "--unsafe-no-fsync",
        *flags,
    ]
    with open(f"{folder}/etcd.log", "wb") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            wait_for(lambda: "serving" in open(log.name).read() or server.poll() is not None, "etcd")  # noqa: SIM115
            assert server.poll() is None
            yield client.number
        finally:
            server.kill()


def bracketed(host):
    return f"[{host}]" if ":" in host else host


class Nodes:
    """Starts the nodes of one job, each with a run folder of its own."""

    def __init__(self, lab, backend, port, host="127.0.0.1"):
        self.lab, self.backend, self.port, self.host = lab, backend, port, host
        self.jobs = {}
        #: The node that serves a c10d store.
        self.serving = 0

    def start(self, node, *words, nnodes, conf=(), run_id="test", **options):
        conf = [*conf, *[f"is_host={node == self.serving}"] * (self.backend == "c10d")]
        flags = [f"--nnodes={nnodes}", f"--node-rank={node}", f"--rdzv-backend={self.backend}", f"--rdzv-id={run_id}"]
        flags += [
            f"--rdzv-endpoint={bracketed(self.host)}:{self.port}",
            *[f"--rdzv-conf={','.join(conf)}"] * bool(conf),
        ]
        root = self.lab / f"run{len(self.lab.jobs)}"
        job = self.jobs[node] = self.lab.start(*flags, *words, run_dir=root, **options)
        job.run_dir = root / f"node-{node}" if node else root
        return job

    def start_all(self, count, *words, nnodes=None, **options):
        return [self.start(node, *words, nnodes=nnodes or count, **options) for node in range(count)]

    def start_in_turn(self, count, *words, **options):
        """Starts node 0 before the others, so that it leads with either store."""
        first = self.start(0, *words, **options)
        first.await_event("nodes_awaited")
        return [first, *(self.start(node, *words, **options) for node in range(1, count))]


def processes_of(job):
    return [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]


def freeze(job):
    """Simulates a hung machine: no process runs, and no connection is closed."""
    frozen = processes_of(job)
    for process in frozen:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGSTOP)
    return frozen


def send(processes, signum):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signum)


def crash(job):
    send(freeze(job), signal.SIGKILL)
    job.wait()


def finish_alike(jobs):
    """Waits for all, and returns the one result that they share."""
    keys = ("outcome", "exit_code", "attempts", "culprit", "victims", "history")
    results = [{key: job.wait().result[key] for key in keys} for job in jobs]
    assert all(result == results[0] for result in results), results
    assert len({job.status for job in jobs}) == 1
    return results[0]


class Network:
    """Network namespaces on one bridge, each kept alive by a process of ours."""

    def __init__(self, stack, count):
        self._holders = []
        for _ in range(count + 1):
            holder = stack.enter_context(
                subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; read x"], stdin=-1, stdout=-1)
            )
            holder.stdout.readline()
            self._holders.append(holder.pid)
        self._ip(-1, "link add name lan up type bridge")
        for node in range(count):
            self._ip(-1, f"link add name port{node} master lan up type veth peer name eth0 netns {self._holders[node]}")
            self._ip(
                node,
                f"address add 10.78.0.{node + 1}/24 dev eth0",
                f"address add fd78::{node + 1}/64 dev eth0 nodad",
                "link set eth0 up",
                "link set lo up",
            )

    def inside(self, node):
        return ["nsenter", f"--net=/proc/{self._holders[node]}/ns/net"]

    def plug(self, node, connected):
        self._ip(-1, f"link set port{node} {'master lan' if connected else 'nomaster'}")

    def _ip(self, node, *commands):
        for command in commands:
            subprocess.run([*self.inside(node), "ip", *command.split()], check=True)
