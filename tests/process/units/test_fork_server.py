"""Many processes that start together come from the fork server, and are just like those that the supervisor forks."""

import os
import signal
import sys

import psutil
import pytest

from harness import descendants, wait_for
from rankwarden.system.spawn import Launch, SpawnError, program_of
from strain import with_descriptors

MANY = 40
STATE = """
echo "$PPID" >parent$RANK
read -r _ _ _ _ group session _ </proc/$$/stat
echo "leads $((group == $$ && session == $$))"
grep -v 'file locks' /proc/$$/limits
grep 'file locks' /proc/$$/limits >tag$RANK
readlink /proc/self/fd/0 $(seq -f /proc/self/fd/%g 2 400) | tr -d 0-9 | sort
env | cut -d= -f1 | sort
printf %s "$ODD" "$1" | od -c
exec grep -E '^(SigBlk|SigIgn|Cpus_allowed_list|Umask)' /proc/self/status
"""


def launcher(*changes):
    """A prefix that counts the supervisor's forks in the file `forks`, after making these changes to it."""
    code = f"""
import os, sys
from rankwarden.commands import main
from rankwarden.runtime.processes import forks
from rankwarden.runtime.startup import early_server
from rankwarden.system import fork_server, linux
def start_early(plan, real=early_server.start_early):
    counter = os.open("forks", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.register_at_fork(before=lambda: os.write(counter, b"."))
    {"; ".join(changes)}
    return real(plan)
early_server.start_early = start_early
del sys.argv[1]
main()
"""
    return [sys.executable, "-c", code]


def instead_of_the_server(script):
    return f"fork_server.command = lambda *_: ['sh', '-c', {script!r}]"


def in_the_server(statement):
    edit = f"word.replace('serve(', {f'import os, system.fork_server as server; {statement}; serve('!r})"
    return f"fork_server.command = lambda *given, real=fork_server.command: [{edit} for word in real(*given)]"


def forks(lab):
    return len((lab / "forks").read_text())


def test_a_rank_cannot_tell_which_process_forked_it(lab):
    settings = ["prlimit", "--nofile=700:", "--core=12345", "taskset", "1", "env", "--ignore-signal=HUP,URG"]
    options = {"prefix": [*settings, *launcher()], "env": {"ODD": "\udcff=é\n"}}
    words = ["--no-python", "sh", lab.file("state.sh", STATE), "\udcfe"]
    few = lab.run("--nproc-per-node=2", *words, **options)
    assert (few.status, forks(lab)) == (0, 2)
    many = lab.run("--nproc-per-node", MANY, *words, **options)
    assert (many.status, forks(lab)) == (0, 1)
    state = few.log(0).read_text()
    assert "leads 1" in state and " 700 " in state and "SigBlk:\t0000000000000000" in state
    for rank in range(MANY):
        assert many.log(rank).read_text() == state
    assert {int((lab / f"parent{rank}").read_text()) for rank in range(MANY)} == {many.supervisor_pid}
    assert len({(lab / f"tag{rank}").read_text() for rank in range(MANY)}) == MANY


def test_the_descriptors_that_shell_scripts_use_are_free(lab):
    # `exec 9>lock` would close a kill pipe that had this number.
    script = lab.file("rank.sh", "for each in 3 4 5 6 7 8 9; do [ ! -e /proc/$$/fd/$each ] || exit $each; done")
    job = lab.run("--nproc-per-node=4", "--no-python", "sh", script, prefix=launcher())
    assert (job.status, forks(lab)) == (0, 1)


@pytest.mark.parametrize("ranks", [1, MANY])
@pytest.mark.parametrize(
    ("program", "status", "reason"),
    [("nowhere", 127, "No such file"), ("./text", 126, "a script needs a #! line"), ("./data", 126, "denied")],
)
def test_a_program_that_cannot_run_is_explained(lab, ranks, program, status, reason):
    (lab / "data").touch()
    (lab / "text").write_text("true\n")
    (lab / "text").chmod(0o755)
    job = lab.run("--nproc-per-node", ranks, "--no-python", program)
    assert job.status == status
    assert f"cannot run {program}" in job.culprit["message"] and reason in job.culprit["message"]


@pytest.mark.parametrize(("word", "env"), [("a\0b", {}), ("a", {"A": "a\0B=b"}), ("a", {"A=B": "c"})])
def test_what_c_would_misread_is_refused(word, env):
    with pytest.raises(SpawnError, match=r"cannot run echo: (embedded null|illegal environment)"):
        program_of(Launch(argv=["echo", word], env=env, file_limit=(64, 64)), tag=1)


def test_its_forks_die_with_a_supervisor_and_a_guardian_that_are_killed_together(lab):
    # Even ranks need the kill pipe for their child, and odd ones, which close it, need the parent-death signal.
    closes = 'for each in /proc/$$/fd/*; do eval "exec ${each##*/}<&-"; done'
    script = f"if ((RANK % 2)); then {closes}; else sleep 1000 & fi; : >up$RANK; exec sleep 1000"
    job = lab.start("--no-cgroup", "--nproc-per-node", MANY, "--no-python", "bash", lab.file("rank.sh", script))
    wait_for(lambda: len(list(lab.folder.glob("up*"))) == MANY, "the ranks")
    for signum in (signal.SIGSTOP, signal.SIGKILL):
        os.kill(job.supervisor_pid, signum)
        os.kill(job.pid, signum)
    job.wait()
    wait_for(lambda: not descendants(), "the tree to go")


@pytest.mark.parametrize(
    "changes",
    [
        [instead_of_the_server("exit 1")],
        [instead_of_the_server("sleep 1000"), "forks._ANSWER_WAIT = 0.1"],
        ["linux._prctl(36, 0, 0, 0, 0)", "linux.become_subreaper = lambda: False"],
    ],
    ids=["it fails", "it stalls", "no subreaper"],
)
def test_each_rank_runs_once_without_the_server(lab, changes):
    words = ["--nproc-per-node", MANY, "--no-python", "sh", "-c", "echo $RANK"]
    job = lab.run(*words, prefix=launcher(*changes))
    assert (job.status, job.result["leftovers"], forks(lab)) == (0, [], MANY + 1)
    assert sorted(map(int, job.stdout.split())) == list(range(MANY))


def test_a_stop_while_the_forks_are_held_lets_none_begin(lab):
    stall = "lambda *given, real=os.waitpid: (real(*given), open('forked', 'w'), time.sleep(1000))"
    mute = in_the_server(f"import time; os.waitpid = {stall}")
    prefix = launcher(mute, "forks._ANSWER_WAIT = 1000")
    job = lab.start("--nproc-per-node", MANY, "--no-python", "touch", "began", prefix=prefix)
    lab.await_marks("forked")
    result = job.signal(signal.SIGTERM).wait().result
    assert (result["outcome"], result["leftovers"], (lab / "began").exists()) == ("stopped", [], False)
    assert not job.events("internal_error")


def test_a_rank_that_ends_before_a_slow_sibling_has_run_is_known_to_have_begun(lab):
    slow = "lambda real=os.fork: (pid := real()) or time.sleep(0.3 * (os.getpid() % 8 == 0)) or 0"
    prefix = launcher(in_the_server(f"import time; server.bare_fork = {slow}"))
    job = lab.run("--nproc-per-node", MANY, "--no-python", "true", prefix=prefix)
    assert (job.status, len(job.events("process_started"))) == (0, MANY)


def test_a_restart_of_hundreds_gets_new_servers_and_leaves_none(lab):
    script = lab.file("rank.sh", "[ $RANK.$RANKWARDEN_ATTEMPT = 199.0 ] && exit 3; exec sleep 1000")
    job = lab.start("--nproc-per-node=200", "--max-restarts=1", "--no-python", "sh", script, prefix=launcher())
    supervisor = psutil.Process(job.supervisor_pid)
    wait_for(lambda: sum(each["attempt"] for each in job.events("process_started")) == 200, "the restart", pause=0.2)
    wait_for(lambda: len(supervisor.children()) == 200, "only ranks", pause=0.2)
    assert (job.signal(signal.SIGTERM).wait().result["leftovers"], forks(lab)) == ([], 4)


def test_it_needs_no_more_descriptors_than_a_job_is_promised(lab):
    script = 'echo $RANK >>began; until [ "$(wc -l <began)" = 40 ]; do sleep 0.3; done'
    job = lab.run("--nproc-per-node", MANY, "--no-python", "sh", "-c", script, prefix=with_descriptors(4 * MANY + 40))
    assert (job.status, job.events("logs_unwritable")) == (0, [])
