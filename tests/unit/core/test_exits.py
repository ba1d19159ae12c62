"""What an exit means, and when a process that will not exit is spared."""

import signal

import pytest

from rankwarden import frameworks
from rankwarden.core.diagnosis import exits
from rankwarden.core.diagnosis.exits import Exit, ScriptEnd
from rankwarden.core.health.exit_rules import SaveCandidate, could_tear_a_checkpoint
from rankwarden.core.records.evidence import Complaint, Evidence, Raised
from rankwarden.core.records.identity import UnitId
from rankwarden.core.records.stacks import Frame, Snapshot, Thread

UNIT = UnitId("r", 0)
TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\nValueError: bad\n'
STOPPED = {"signalled_at": 5, "stop_signal": signal.SIGTERM}
UNDER_A_SHELL = {"programs": [2]}


def read(status, script=(), oom_killed=(), **facts):
    seen = Exit(pid=1, status=status, exited_at=10, script=ScriptEnd(**dict(script)), **{"programs": [1]} | facts)
    evidence = exits.with_status(Evidence(unit=UNIT, rank=0), seen)
    return exits.with_errors(evidence, seen, frameworks.load("torch"), lambda pids: bool({*pids} & {*oom_killed}))


@pytest.mark.parametrize(
    ("evidence", "status", "ended_by_us"),
    [
        (read(-15, **STOPPED), -15, True),
        (read(-15), -15, False),
        (read(-9, **STOPPED), -9, False),
        (read(-9, was_killed=True, **STOPPED), -9, True),
        (read(143, {"sigterm_at": 6}, **STOPPED), -15, True),
        (read(143, {"sigterm_at": 4}, **STOPPED), -15, False),
        (read(-6, {"sigterm_at": 6, "is_exiting": True}, **STOPPED), -15, True),
        (read(-6, {"sigterm_at": 6}, **STOPPED), -6, False),
        (read(143), 143, False),
        (read(139, {"vanished": True}, **UNDER_A_SHELL), -11, False),
        (read(139, {"vanished": True}), 139, False),
        (read(-15, {"exit_code": 3, "leaving_at": 4}, **STOPPED), 3, False),
    ],
)
def test_the_status_is_the_programs_own(evidence, status, ended_by_us):
    assert (evidence.status, evidence.ended_by_us) == (status, ended_by_us)


def test_an_exception_under_a_shell_counts_only_if_the_shell_fails():
    script = {"raised": Raised("ValueError", "", 1)}
    assert read(0, script, **UNDER_A_SHELL).raised is None
    assert read(1, script, **UNDER_A_SHELL).raised == read(0, script).raised == script["raised"]


def test_a_printed_traceback_counts_only_if_the_probe_did_not_see_the_script_end():
    assert read(1, stderr=TRACEBACK).raised.message == "ValueError: bad"
    assert read(1, {"is_exiting": True, "exit_code": 1}, stderr=TRACEBACK).raised is None


def test_behind_a_raised_system_exit_only_a_traceback_at_the_very_end_counts():
    assert read(1, {"is_exiting": True}, stderr=TRACEBACK + "giving up\n").raised.message == "ValueError: bad"
    assert read(1, {"is_exiting": True}, stderr=TRACEBACK + "step\n" * 5).raised is None


NATIVE_FRAMES = "".join(f"frame #{number}: <unknown function> (libtorch_cuda.so)\n" for number in range(60))
FROM_EVERY_WATCHDOG = [
    "Process group watchdog thread terminated with exception",
    "To avoid data inconsistency, we are taking the entire process down.",
    "Received a dump signal due to a collective timeout from rank 3",
    "Observed flight recorder dump signal from another rank via TCPStore.",
    "ProcessGroupNCCL's watchdog got stuck for 480 seconds",
]


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        ("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)", Complaint.PEER_LATE),
        ("ncclRemoteError: A call failed", Complaint.PEER_GONE),
        ("NCCL error: remote process exited or there was a network error", Complaint.PEER_GONE),
        ("NCCL WARN socketProgress: Connection closed by remote peer b<4711>", Complaint.PEER_GONE),
        ("[1] is setting up NCCL communicator and retrieving ncclUniqueId from [0]", Complaint.PEER_LATE),
        ("This may indicate a possible application crash on rank 0", Complaint.PEER_LATE),
        ("NCCL communicator was aborted on rank 1.", Complaint.PEER_GONE),
    ],
)
def test_a_victim_is_known_by_nccls_words_however_much_follows_them(message, complaint):
    output = f"{message}\n{NATIVE_FRAMES}{FROM_EVERY_WATCHDOG[1]}\n{NATIVE_FRAMES}"
    raised = {"raised": Raised("DistBackendError", f"Traceback\nDistBackendError: NCCL\n{message}\n{NATIVE_FRAMES}")}
    for evidence in (read(-6, stderr=output), read(-6, stdout=output), read(1, raised)):
        assert (evidence.complaint, evidence.by_watchdog) == (complaint, False)


@pytest.mark.parametrize("message", FROM_EVERY_WATCHDOG)
def test_what_every_watchdog_prints_proves_nothing(message):
    assert read(-6, stderr=f"{message}\n{NATIVE_FRAMES}").by_watchdog


def test_whichever_came_first_of_a_device_fault_and_a_complaint_counts():
    fault, echo = "CUDA error: an illegal memory access was encountered\n", "NCCL communicator was aborted\n"
    own, victim = read(-6, stderr=fault + echo), read(-6, stderr=echo + fault)
    assert (own.device_fault, own.complaint) == (fault.strip(), None)
    assert (victim.device_fault, victim.complaint) == (None, Complaint.PEER_GONE)


def test_an_error_about_a_peer_is_a_complaint_unless_the_process_crashed():
    assert read(1, stderr="[gloo/transport/tcp/pair.cc:547] Connection closed by peer").complaint is Complaint.PEER_GONE
    assert read(1, stderr="BrokenPipeError").complaint is Complaint.CONNECTION
    assert read(-11, stderr="[gloo/transport/tcp/pair.cc:547] Connection closed by peer").complaint is None


def test_our_own_kill_is_never_taken_for_lack_of_memory():
    assert read(-9, oom_killed=[1]).out_of_memory
    assert not read(-9, oom_killed=[7]).out_of_memory
    assert not read(-9, oom_killed=[1], was_killed=True, **STOPPED).out_of_memory


def test_a_lost_worker_is_named_with_its_cause():
    raised = Raised("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed. ", "")
    evidence = read(1, {"raised": raised}, workers={7: 3}, oom_killed=[7])
    assert evidence.lost_worker == "its DataLoader worker 3 (pid 7) was killed by the kernel, for want of memory"


def candidate(*saving, said_so=False, in_collective=False):
    """One flag for each thread, the main one first."""
    save, other = Frame("/lib/torch/serialization.py", 1, "save"), Frame("train.py", 1, "step")
    threads = tuple(Thread("", (save if each else other,)) for each in saving)
    snapshot = Snapshot(unit=UNIT, rank=0, pid=1, is_program=True, threads=threads)
    return SaveCandidate(snapshot=snapshot, said_so=said_so, in_collective=in_collective)


@pytest.mark.parametrize(
    ("process", "a_rank_has_exited", "is_spared"),
    [
        (candidate(False), False, False),
        (candidate(True), True, True),
        (candidate(said_so=True), False, True),
        (candidate(True, in_collective=True), False, True),
        (candidate(True, in_collective=True), True, False),
        (candidate(False, True, in_collective=True), True, True),
    ],
)
def test_a_save_that_can_still_finish_is_spared(process, a_rank_has_exited, is_spared):
    assert could_tear_a_checkpoint([candidate(False), process], a_rank_has_exited) is is_spared
