"""The same launch line on two nodes, under the real torchrun and under rankwarden.

The lines have the shapes of those that frameworks and computing centres publish. Each is run by a shell on node1
(10.78.0.1) and on node2, with N set to 0 and 1. `$(each A B)` is A on node1 and B on node2.
"""

import json
import re
import subprocess
import sys

import pytest

from harness import PATIENCE, RANKWARDEN, TORCHRUN, Job, sample_of, wait_for
from nodes import crash

OURS = f"{RANKWARDEN} run"
HOSTS = """\
127.0.0.1 localhost
10.78.0.1 node1.cluster.test node1 node1-ib
10.78.0.2 node2.cluster.test node2
"""
#: It does without torch, which is slow to import. The ranks prove that MASTER_ADDR leads to rank 0.
REPORT = """
    import re, socket
    OUT, WORLD = os.environ["OUT"], int(os.environ["WORLD_SIZE"])
    if RANK == 0:
        server = socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
        mark(f"{OUT}.port", server.getsockname()[1])
        for _ in range(WORLD - 1):
            server.accept()
    else:
        await_mark(f"{OUT}.port")
        socket.create_connection((os.environ["MASTER_ADDR"], int((HERE / f"{OUT}.port").read_text()))).close()
    wanted = "RANK$|WORLD_SIZE|LOCAL_|GROUP_|ROLE_|OMP_|TORCHELASTIC_MAX|TORCHELASTIC_RUN"
    seen = {name: value for name, value in os.environ.items() if re.match(wanted, name)}
    sys.stdout.write(f"seen {json.dumps([socket.gethostname(), sys.argv[1:], sorted(seen.items())])}\\n")
"""
STATIC = "--nnodes 2 --node_rank $N --master_addr node1 --master_port 6000"
C10D = "--nnodes 2 --rdzv_backend c10d --rdzv_endpoint node1:29500 --rdzv_id 101"

LINES = {
    "Megatron": f"--nproc_per_node 2 {STATIC} job.py --seq-length 1024 --bf16",
    "BigScience": "--nproc_per_node 2 --nnodes 2 --node_rank $N --rdzv_endpoint node1:6000 --rdzv_backend static"
    " --max_restarts 0 --role $(hostname -s): --tee 3 job.py",
    "torchtitan": "--nnodes 2 --nproc_per_node 2 --rdzv_id 101 --rdzv_backend c10d --rdzv_endpoint 10.78.0.1:29500"
    " --local-ranks-filter 0 --role rank --tee 3 -m job --job.config_file llama.toml",
    "NeMo-Run": "--rdzv-backend c10d --rdzv-endpoint node1:29500 --rdzv-id 7 --nnodes 2 --nproc-per-node 1"
    " --node-rank $N --tee 3 --no-python python job.py",
    "LLaMA-Factory, elastic": "--nnodes 1:2 --nproc-per-node 1 --rdzv-id run --rdzv-backend c10d"
    " --rdzv-endpoint node1:29500 --max-restarts 3 job.py sft.yaml",
    "Axolotl": "--nnodes=2 --nproc-per-node=1 --node-rank=$N --rdzv-backend=c10d --rdzv-id=axolotl-1"
    " --rdzv-endpoint=node1:29400 --rdzv-conf=join_timeout=1800 -m job config.yaml",
    "OLMo": "--nnodes 2:2 --rdzv_id=12347 --rdzv_backend=static --rdzv_endpoint=node1:29400 --node_rank=$N"
    " --rdzv_conf=read_timeout=420 job.py",
    "a centre's is_host": "--nnodes=2 --rdzv_backend c10d --rdzv_endpoint=node1-ib:29500"
    " --rdzv_conf=is_host=$(each 1 0) job.py",
    "Kubeflow": "PET_NNODES=2 PET_NPROC_PER_NODE=2 PET_NODE_RANK=$N PET_MASTER_ADDR=node1 PET_MASTER_PORT=23456 job.py",
    "c10d with one rank for all": f"{C10D} --node_rank 0 job.py",
    "c10d with ranks that it does not read": f"{C10D} --node_rank=-1 --master_port=-1 --master_addr= job.py",
    "c10d with a role for each node": f"{C10D} --role $(each learner actor) --nproc_per_node $(each 1 2) job.py",
    "localhost on the first node": "--nnode=2 --node_rank=$N --master_addr=$(each localhost 10.78.0.1) job.py",
    "any address on the first node": "--nnodes=2 --node_rank=$N --master_addr=$(each 0.0.0.0 node1) job.py",
    "c10d, loopback and the default port": "--nnodes=2 --rdzv_backend=c10d"
    " --rdzv_endpoint=$(each 127.0.0.1 node1.cluster.test:29400) job.py",
    "an endpoint on one node and master flags on the other": "--nnodes=2 --node_rank=$N"
    " $(each --rdzv_endpoint=node1:29500 --master_addr=10.78.0.1) job.py",
    "IPv6 in brackets": "--nnodes=2 --node_rank=$N --master_addr='[fd78::1]' job.py",
    "IPv6 without brackets": "--nnodes=2 --node_rank=$N --rdzv_endpoint=fd78::1:6000 job.py",
    "static does not read local_addr": f"{STATIC} --local_addr=nowhere.invalid job.py",
    "c10d with local_addr": f"{C10D} --local_addr=10.78.0.$(each 1 2) job.py",
    "a quoted conf": f"""{C10D} "--rdzv-conf='join_timeout=5,last_call_timeout=1,timeout=5'" job.py""",
    "a conf for another back end": f"{C10D} --rdzv_conf=is_host=$(each y n),protocol=http,key=a,timeout=none job.py",
    "a conf that static does not read": f"{STATIC} --rdzv_conf=is_host=auto,store_type=file,timeout=60 job.py",
    "restarts that differ": f"{STATIC} --max_restarts $(each 0 99999999999) job.py",
    "ranges that differ": "--nnodes $(each 2 1:2) --node_rank $N --master_addr node1 job.py",
    "a range with no real limit": "--nnodes 2:100000 --rdzv_backend c10d --rdzv_endpoint node1"
    " --rdzv_conf last_call_timeout=1 job.py",
    "standalone with a range": "OUT=$OUT$N --standalone --nnodes 1:4 --rdzv_endpoint=:29500 --rdzv_backend="
    " --rdzv_conf last_call_timeout=1 job.py",
    "a range on any free port": "OUT=$OUT$N --nnodes 1:4 --rdzv_backend c10d --rdzv_endpoint localhost:0"
    " --rdzv_conf last_call_timeout=1 job.py",
    # Without ranks, whichever node comes first would be ours, and the first by name torchrun's.
    "a file store": '--nnodes 2 --node_rank $N --rdzv_backend c10d --rdzv_endpoint "$PWD/$OUT meeting"'
    " --rdzv_conf store_type=file job.py",
    "one log folder": f"{STATIC} --log_dir logs -r $(each 2 0) --role 'a/b c' job.py '${{local_rank}}'",
}


class Pair:
    """Two nodes with names, addresses and an /etc/hosts of their own."""

    def __init__(self, lab, network):
        self.lab, self.network = lab, network
        self.hosts = [lab / "hosts1", lab / "hosts2"]
        for path in self.hosts:
            path.write_text(HOSTS)
        del lab.env["GLOO_SOCKET_IFNAME"], lab.env["TP_SOCKET_IFNAME"]
        lab.script(REPORT)

    def start(self, node, launcher, line, out):
        variables, words = re.fullmatch(r"((?:[A-Z_]+=\S* )*)(.*)", line).groups()
        script = f"""
            each() {{ shift $N; echo "$1"; }}
            hostname node{node + 1} && mount --bind {self.hosts[node]} /etc/hosts || exit
            {variables} exec {launcher} {words}
        """
        command = [*self.network.inside(node), "unshare", "--uts", "--mount", "sh", "-c", script]
        env = self.lab.env | {"N": str(node), "OUT": out, "TMPDIR": str(self.lab.folder)}
        with open(self.lab / f"{out}.{node}", "wb") as log:
            return subprocess.Popen(command, env=env, cwd=self.lab.folder, stdout=log, stderr=log)

    def output(self, out, node):
        return (self.lab / f"{out}.{node}").read_text()

    def finish(self, started, out):
        """What the ranks printed, with its labels. Every node must complete."""
        try:
            wait_for(lambda: any(codes := [each.poll() for each in started]) or None not in codes, out, 2 * PATIENCE)
        finally:
            print(*(f"--- {out} on node{node + 1}\n{self.output(out, node)}" for node in range(2)), sep="\n")
        assert [each.poll() for each in started] == [0, 0]
        text = self.output(out, 0) + self.output(out, 1)
        text = re.sub(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "<uuid>", text)
        found = re.findall(r"^(.*)seen (\[.*)$", text, re.MULTILINE)
        return sorted((label, json.loads(seen)) for label, seen in found)

    def run(self, launcher, line, out):
        return self.finish([self.start(node, launcher, line, out) for node in range(2)], out)

    def compare(self, line):
        theirs = self.run(TORCHRUN, line, "torchrun")
        assert {seen[0] for _, seen in theirs} == {"node1", "node2"}
        assert self.run(OURS, line, "rankwarden") == theirs


@pytest.fixture
def pair(lab, network):
    return Pair(lab, network)


@pytest.mark.parametrize("line", sample_of(LINES.values(), 3), ids=list(LINES))
def test_a_line_gives_the_same_ranks_as_under_torchrun(pair, line):
    pair.compare(line)


@pytest.mark.parametrize(
    "line",
    [
        "--nnodes 2 --rdzv_backend c10d --rdzv_endpoint head:29500 job.py",
        "--nnodes 2 --node_rank $N --master_addr head job.py",
    ],
)
def test_a_name_that_resolves_late_is_looked_up_again(pair, line):
    started = [pair.start(node, OURS, line, "late") for node in range(2)]
    for node in range(2):
        wait_for(lambda node=node: "head:29500" in pair.output("late", node), "a word about the wait")
        with open(pair.hosts[node], "a") as hosts:
            hosts.write("10.78.0.1 head\n")
    assert len(pair.finish(started, "late")) == 2


def test_the_wait_for_a_c10d_store_is_not_cut_short_by_timeouts_that_are_not_for_it(pair):
    line = f"{C10D} --rdzv_conf timeout=1,join_timeout=4 job.py"
    early = pair.start(1, OURS, line, "late")
    wait_for(lambda: "node1:29500" in pair.output("late", 1), "a word about the wait")
    assert len(pair.finish([pair.start(0, OURS, line, "late"), early], "late")) == 2


@pytest.mark.parametrize("first", [OURS, TORCHRUN], ids=["rankwarden", "torchrun"])
def test_a_c10d_job_runs_beside_another_that_has_its_endpoint(lab, pair, first):
    lab.script("mark(f'up{RANK}'); await_mark('release')", "hold.py")
    holding = [pair.start(node, first, f"{C10D} hold.py", "first") for node in range(2)]
    lab.await_marks("up0", "up1")
    assert len(pair.run(OURS, f"{C10D} --rdzv_id second job.py", "second")) == 2

    # A node of the third job comes only after the endpoint has changed hands.
    early = pair.start(0, OURS, f"{C10D} --rdzv_id third job.py", "third")
    wait_for(lambda: "1 of 2" in pair.output("third", 0), "the third job to wait for its nodes")
    (lab / "release").touch()
    pair.finish(holding, "first")
    assert len(pair.finish([early, pair.start(1, OURS, f"{C10D} --rdzv_id third job.py", "third")], "third")) == 2


@pytest.mark.parametrize(
    "endpoint", ["10.78.0.3:29500", "node1:29500 --rdzv_conf is_host=0"], ids=["on another machine", "on a node"]
)
def test_jobs_meet_at_a_c10d_store_that_belongs_to_no_job(lab, pair, endpoint):
    script = """
        import torch.distributed
        store = torch.distributed.TCPStore("127.0.0.1", 29500, is_master=True, wait_for_workers=False)
        mark("serving")
        sys.stdin.read()
    """
    command = [*pair.network.inside(0 if "node1" in endpoint else 2), sys.executable, lab.script(script, "store.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE):
        lab.await_marks("serving")
        line = f"--nnodes 2 --node_rank $N --rdzv_backend c10d --rdzv_id 101 --rdzv_endpoint {endpoint} job.py"
        pair.compare(line)
        assert len(pair.run(OURS, line, "again")) == 2


def test_the_ranks_meet_although_a_proxy_passes_on_only_the_port_of_a_c10d_endpoint(lab, pair):
    script = """
        import contextlib, select, socket, threading

        def relay(near):
            with near, contextlib.suppress(OSError), socket.create_connection(("10.78.0.1", 29500)) as far:
                while data := (source := select.select([near, far], [], [])[0][0]).recv(65536):
                    (far if source is near else near).sendall(data)

        server = socket.create_server(("", 29500))
        mark("serving")
        while server in select.select([server, sys.stdin], [], [])[0]:
            threading.Thread(target=relay, args=(server.accept()[0],), daemon=True).start()
    """
    with subprocess.Popen([*pair.network.inside(2), sys.executable, lab.script(script, "proxy.py")], stdin=-1):
        lab.await_marks("serving")
        pair.compare(
            "--nnodes 2 --rdzv_backend c10d --rdzv_endpoint 10.78.0.3:29500 --rdzv_conf is_host=$(each 1 0) job.py"
        )


def test_a_file_store_serves_the_next_job_after_one_was_killed(lab, pair):
    line = f"--nnodes 2 --rdzv_backend c10d --rdzv_endpoint {lab / 'meet'} --rdzv_conf store_type=file job.py"
    killed = pair.start(1, OURS, line, "killed")
    wait_for(lambda: "1 of 2" in pair.output("killed", 1), "the job to wait for its nodes")
    crash(Job(killed, None))
    assert len(pair.run(OURS, line, "next")) == 2
    assert not list(lab.folder.glob("meet*"))


def test_a_failure_is_traced_to_a_node_with_its_own_role_and_gets_the_restarts_of_any(lab, pair):
    lab.script("sys.exit(3 if RANK == 2 and ATTEMPT == 0 else 0)")
    flags = "--run-dir run --nproc_per_node 2 --role $(hostname): --max_restarts $(each 0 1)"
    pair.run(OURS, f"{flags} {STATIC} job.py", "roles")
    for folder in ("run", "run/node-1"):
        (failure,) = json.loads((lab / folder / "result.json").read_text())["history"]
        assert [failure["culprit"][key] for key in ("role", "rank", "node")] == ["node2:", 2, 1]


def test_nodes_with_one_rank_share_a_run_folder(lab, pair):
    assert len(pair.run(OURS, f"--run-dir shared {C10D} --node_rank 0 job.py", "same")) == 2
    assert len(list((lab / "shared").rglob("result.json"))) == 2
