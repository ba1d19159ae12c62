"""The loop's thread makes no call that a stalled disk or name server could block. strace watches it."""

import re
import shutil
import signal
import urllib.request

import pytest

from harness import descendants, require, role, wait_for
from nodes import Nodes, finish_alike
from rankwarden.system.ports import Port

#: Calls on a path, and calls on a descriptor that reach its file system.
WATCHED = "%file,read,pread64,readv,write,pwrite64,writev,getdents64,fsync,fdatasync,ftruncate,flock,fstatfs,connect"
IN_MEMORY = ("/proc", "/sys", "/dev", "/memfd:")
LITERAL = r'"((?:[^"\\]|\\.)*)"'


def blocking_calls(trace):
    """Those after the job has begun, which is when the supervisor first reads its signals."""
    found = []
    for line in trace.partition("[signalfd]>")[2].splitlines()[1:]:
        name, _, arguments = line.partition("(")
        paths = re.findall(r"^\d+<(/[^>]*)>", arguments)
        if name == "connect":
            paths += re.findall(r'sun_path="(/[^"]*)"', arguments) + re.findall(r"htons\((53)\)", arguments)
        elif not paths and name != "getcwd" and re.fullmatch(r"\w+", name) and not re.match(r"\d+<", arguments):
            paths = re.findall(LITERAL, arguments)[:1]
        if any(not path.startswith(IN_MEMORY) for path in paths):
            found.append(line[:200])
    return found


@pytest.fixture
def traced(lab):
    """Options that start a job under strace. At the test's end, no job's loop may have made a blocking call."""
    require(shutil.which("strace"), "strace")
    yield {"prefix": ["strace", "-DD", "-ff", "-qq", "-y", "-s0", "-bexecve", f"-e{WATCHED}", "-o", lab / "trace"]}
    wait_for(lambda: not descendants(), "strace to end")
    for job in lab.jobs:
        trace = (lab / f"trace.{job.supervisor_pid}").read_text()
        assert "[signalfd]>" in trace
        assert "\n".join(blocking_calls(trace)[:10]) == ""


def test_the_check_tells_a_disk_from_memory():
    harmless = ['openat(AT_FDCWD</home>, "/proc/1/stat", O_RDONLY) = 9', 'write(7<pipe:[1]>, ""..., 1) = 1']
    harmful = [
        'openat(AT_FDCWD</home>, "train.py", O_RDONLY) = 9',
        'write(9</home/events.jsonl>, ""..., 1) = 1',
        'mkdir("/home/logs", 0777) = 0',
        'connect(9<socket:[1]>, {sa_family=AF_INET, sin_port=htons(53), sin_addr=inet_addr("127.0.0.1")}, 16) = 0',
    ]
    assert blocking_calls("\n".join([harmful[0], "read(3<anon_inode:[signalfd]>)", *harmless, *harmful])) == harmful


def test_a_job_file_with_every_kind_of_check_and_a_crash(lab, traced):
    port = Port()
    serves = f"""
        from http.server import HTTPServer, SimpleHTTPRequestHandler
        HTTPServer(("127.0.0.1", {port.number}), SimpleHTTPRequestHandler).serve_forever()
    """
    train = """
        print("step")
        if ATTEMPT == 0:
            import ctypes; ctypes.string_at(0)
        if ATTEMPT == 1:
            raise ValueError("bad batch")
        mark("up")
        idle()
    """
    job = lab.up(
        role("web", serves, kind="sink", ready={"http": f"http://localhost:{port.number}/"}),
        role("tcp", "idle()", kind="sink", ready={"tcp": f"localhost:{port.number}"}),
        role("file", "mark('file'); idle()", kind="sink", ready={"file": "file"}),
        role("log", "print('at 7'); idle()", kind="sink", ready={"log": r"at \d+"}),
        role("command", "idle()", kind="sink", ready={"command": "true"}),
        role("train", train),
        options=traced,
        max_restarts=2,
        log_attempts=1,
        on_finish="true",
        preflight={"commands": ["true"]},
        metrics_port=(metrics := Port()).number,
    )
    lab.await_marks("up")
    for command in ("status", "stacks"):
        lab.rankwarden(command, job.run_dir, check=True)
    assert (
        b"rankwarden_"
        in urllib.request.build_opener(urllib.request.ProxyHandler({}))
        .open(f"http://127.0.0.1:{metrics.number}/metrics")
        .read()
    )
    assert job.signal(signal.SIGTERM).wait().result["attempts"] == 3
    port.release()
    metrics.release()


def test_a_warm_torch_job_that_hangs(lab, traced):
    script = lab.torch_script("""
        from multiprocessing import shared_memory
        join()
        segment = shared_memory.SharedMemory(create=True, size=1)
        for number, batch in enumerate(torch.utils.data.DataLoader(Numbers(), num_workers=1)):
            step()
            if number == 5 and RANK == 1:
                os.kill(os.getpid(), signal.SIGKILL) if ATTEMPT == 0 else idle()
    """)
    flags = ["--nproc-per-node=2", "--max-restarts=1", "--hang-timeout=5", "--loader-start=pool", "--tee=3"]
    job = lab.run(*flags, f"--log-dir={lab / 'logs'}", script, **traced)
    assert (job.result["attempts"], job.result["outcome"]) == (2, "failed")


def test_two_nodes_that_restart(lab, traced):
    port = Port()
    script = lab.torch_script("""
        join()
        step()
        if RANK == 1:
            raise ValueError("bad batch")
        idle()
    """)
    jobs = Nodes(lab, "c10d", port.number, host="localhost").start_all(2, "--max-restarts=1", script, **traced)
    assert finish_alike(jobs)["attempts"] == 2
    port.release()
