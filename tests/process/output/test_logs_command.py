"""`logs` on real jobs, and folding on a real terminal."""

import os
import signal
import subprocess
import time
from datetime import datetime

from harness import RANKWARDEN, wait_for

IN_TURN = """
    log = Path(os.environ["RANKWARDEN_RUN_DIR"]) / f"logs/default/attempt_0/{RANK}/stdout.log"
    for turn in range(RANK, 6, 2):
        await_mark(f"turn{turn}")
        print(f"line {turn}", flush=True)
        while not log.exists() or f"line {turn}" not in log.read_text():
            time.sleep(0.01)
        mark(f"turn{turn + 1}") if turn != 3 else mark("half")
"""

TOGETHER = """
    import warnings
    mark(f"up{RANK}")
    await_mark("up0", "up1", "up2")
"""


def test_following_merged_from_the_last_lines_with_their_times(lab):
    began = time.time()
    (lab / "turn0").touch()
    job = lab.start("--nproc-per-node=2", lab.script(IN_TURN))
    lab.await_marks("half")
    words = [RANKWARDEN, "logs", "-f", "--merged", "--timestamps", "--tail=3", "--since=1h"]
    with subprocess.Popen(words, env=lab.env, stdout=subprocess.PIPE, text=True) as follower:
        first = follower.stdout.readline()
        (lab / "turn4").touch()
        stamps, lines = zip(*(line.split(" ", 1) for line in [first, *follower.stdout]), strict=True)
    assert list(lines) == [f"[default:{turn % 2}] line {turn}\n" for turn in range(1, 6)]
    moments = [began, *(datetime.fromisoformat(each).timestamp() for each in stamps), time.time()]
    assert moments == sorted(moments)
    assert sorted(os.listdir(job.wait().log(0).parent)) == [".stdout.log.times", "stdout.log"]


def test_following_ends_quietly_once_its_reader_has_gone(lab):
    job = lab.start("--no-python", "sh", "-c", "echo only; exec sleep 1000")
    wait_for(job.log(0).exists)
    follower = lab.start("-f", command="logs", run_dir=None, stdout=subprocess.PIPE)
    with follower.process.stdout as pipe:
        assert pipe.readline() == b"only\n"
    assert (follower.wait().status, follower.stderr) == (-signal.SIGPIPE, "")
    with open("/dev/full", "wb") as full:
        refused = lab.start(command="logs", run_dir=None, stdout=full).wait()
    assert (refused.status, refused.stderr) == (
        1,
        "rankwarden: error: cannot print the logs: No space left on device\n",
    )
    job.signal(signal.SIGTERM).wait()


def test_a_terminal_shows_once_what_the_ranks_print_alike(lab):
    script = lab.script(
        TOGETHER
        + """
    import traceback
    warnings.warn("slow " + "path")
    try:
        raise ValueError("bad " + ("label" if RANK == 1 else "batch"))
    except ValueError:
        sys.stderr.write(traceback.format_exc())
    """
    )
    live, later = lab.terminal(columns=200, lines=60), lab.terminal(columns=200, lines=60)
    job = lab.start("--nproc-per-node=3", script, terminal=live)
    live.await_text("completed")
    assert all("slow path" in job.wait().log(rank, "stderr").read_text() for rank in range(3))
    assert lab.rankwarden("logs").stdout.count("slow path") == 3
    lab.start(command="logs", run_dir=None, terminal=later).wait()
    for terminal in (live, later):
        text = "\n".join(terminal.rows())
        assert [text.count(each) for each in ("slow path", "ValueError: bad batch")] == [1, 1], text
        assert "[default:1] ValueError: bad label" in text
    assert "[default:0,2] ValueError: bad batch" in later.rows()


def test_a_held_warning_comes_before_a_prompt_and_before_the_last_screen(lab):
    script = lab.script(
        TOGETHER
        + """
    if RANK == 0:
        warnings.warn("first " + "one")
        input("go on? ")
        warnings.warn("last " + "one")
    """
    )
    terminal = lab.terminal(columns=200)
    job = lab.start("--nproc-per-node=3", script, terminal=terminal)
    terminal.await_text("go on?")
    assert "first one" in "\n".join(terminal.rows())
    terminal.type("yes\r")
    job.wait()
    text = "\n".join(terminal.rows())
    assert text.index("go on? yes") < text.index("last one") < text.index("completed"), text
