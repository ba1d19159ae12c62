"""Output is relayed completely and in whole lines, whatever the console does."""

import json
import os
import re
import signal
import subprocess
import termios

import psutil

from harness import wait_for

FLOOD = """
    for number in range(int(sys.argv[1])):
        os.write(1, b"%07d" % number + b"x" * 1016 + b"\\n")
    mark("printed")
"""


def test_long_lines_in_pieces_bad_bytes_and_a_last_fragment_all_arrive_unmixed(lab):
    script = lab.script("""
        letter = bytes([65 + RANK])
        for _ in range(50):
            for _ in range(9):
                os.write(1, letter * 1000)
            os.write(1, b"\\xff\\xfe\\n")
        os.write(1, b"last " + letter)
        mark(f"done{RANK}")
        await_mark(*(f"done{rank}" for rank in range(8)))
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    job = lab.run("--nproc-per-node", 8, script)
    written = [[bytes([65 + rank]) * 9000 + b"\xff\xfe"] * 50 + [b"last %c" % (65 + rank)] for rank in range(8)]
    assert sorted(job.stdout_bytes.split(b"\n")) == sorted(line for lines in written for line in lines)
    assert [job.log(rank).read_bytes() for rank in range(8)] == [b"\n".join(lines) for lines in written]


def test_stdout_is_the_jobs_alone_and_passes_byte_for_byte(lab):
    data = os.urandom(6_000_000).replace(b"\n", b"") + b"\n\r\n tail"
    (lab / "data").write_bytes(data)
    assert lab.run("--no-python", "cat", "data").stdout_bytes == data


def test_labels(lab):
    job = lab.run("--label", "--role", "trainer", "--nproc-per-node", 2, lab.script("print('a\\n\\nb')"))
    assert sorted(job.stdout.splitlines()) == [f"[trainer:{rank}] {text}" for rank in (0, 1) for text in ("", "a", "b")]


def test_our_messages_as_json(lab):
    job = lab.run("--log-format", "JSON", "--no-python", "false")
    assert [json.loads(line) for line in job.stderr.splitlines()] == job.events()


def test_logs_rotate_between_lines_and_keep_the_newest(lab):
    job = lab.run("--log-max-size", "100K", "--log-backups", 2, lab.script(FLOOD), 1050)
    files = sorted(job.log(0).parent.glob("stdout*"), reverse=True)
    assert [file.name for file in files] == ["stdout.log.2", "stdout.log.1", "stdout.log"]
    assert [file.stat().st_size for file in files] == [102400, 102400, 51200]
    assert job.stdout_bytes.endswith(b"".join(file.read_bytes() for file in files))


def test_a_slow_console_gets_everything(lab):
    job = lab.start(lab.script(FLOOD), 12_000, stdout=subprocess.PIPE)
    with job.process.stdout as pipe:
        received = b"".join(iter(lambda: os.read(pipe.fileno(), 100), b""))
    assert job.wait().status == 0
    assert received == job.log(0).read_bytes()
    assert len(received) == 12_000 * 1024


def test_a_stalled_console_loses_output_in_bounded_memory_and_is_told_how_much(lab):
    script = lab.script(FLOOD + "\n    await_mark('go')")
    job = lab.start("--log-max-size", "1G", script, 200_000, stdout=subprocess.PIPE)
    lab.await_marks("printed")
    assert psutil.Process(job.supervisor_pid).memory_info().rss < 100 * 2**20
    (lab / "go").touch()
    with job.process.stdout as pipe:
        received = len(pipe.read())
    assert job.wait().status == 0
    lost = sum(map(int, re.findall(r"lost (\d+) bytes", job.stderr)))
    assert lost > 0
    assert received + lost == job.log(0).stat().st_size == 200_000 * 1024


def test_a_job_whose_console_is_never_read_can_be_stopped(lab):
    job = lab.start("--no-python", "yes", stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    wait_for(lambda: job.log(0).exists() and job.log(0).stat().st_size > 2**20)
    with job.process.stdout:
        assert job.signal(signal.SIGTERM).wait().result["outcome"] == "stopped"


def test_a_closed_console_gets_one_warning_and_the_job_goes_on(lab):
    job = lab.start(lab.script(FLOOD + "\n    idle()"), 1000, stdout=subprocess.PIPE)
    job.process.stdout.close()
    lab.await_marks("printed")
    job.await_event("console_closed")
    assert job.signal(signal.SIGTERM).wait().result["outcome"] == "stopped"
    assert job.stderr.count("warning") == 1
    assert job.log(0).stat().st_size == 1000 * 1024


def test_each_ranks_bar_updates_in_its_own_row_and_logs_stay_small(lab):
    script = lab.script("""
        from tqdm import tqdm
        for step in tqdm(range(1000), mininterval=0, miniters=1, desc=f"bar{RANK}"):
            if step in (300, 600):
                await_mark(f"go{step}")
            if step == 450 and RANK == 1:
                print("a plain line")
    """)
    terminal = lab.terminal()
    job = lab.start("--nproc-per-node", 3, script, terminal=terminal)
    for step in (300, 600):
        terminal.await_text(f" {step}/1000", count=3)
        bars = sorted(row for row in terminal.rows() if "/1000" in row)
        assert [row[:17] for row in bars] == [f"[default:{rank}] bar{rank}:" for rank in range(3)]
        assert all(row.endswith("]") for row in bars)
        (lab / f"go{step}").touch()
    terminal.await_text("completed")
    assert sum("/1000" in row for row in terminal.rows()) == 3, "\n".join(terminal.rows())
    assert "[default:1] a plain line" in terminal.rows()
    log = job.wait().log(0, "stderr").read_bytes()
    assert b"1000/1000" in log
    assert len(log) < 1000


def test_nested_bars_stay_in_place(lab):
    script = lab.script("""
        from tqdm import tqdm
        for epoch in tqdm(range(20), mininterval=0, desc="outer"):
            for step in tqdm(range(50), mininterval=0, miniters=1, leave=False, desc="inner"):
                if (epoch, step) == (15, 25):
                    await_mark("go")
    """)
    terminal = lab.terminal()
    job = lab.start(script, terminal=terminal)
    wait_for(lambda: len(rows := terminal.rows()) > 2 and "15/20" in rows[-2] and "25/50" in rows[-1])
    assert len(terminal.rows()) < 8
    (lab / "go").touch()
    terminal.await_text("completed")
    assert job.wait().log(0, "stderr").stat().st_size < 2000


def test_a_bar_reaches_a_file_before_its_line_ends(lab):
    script = lab.script("print('\\rhalf way', end=''); await_mark('go'); print('\\rdone')")
    job = lab.start("--nproc-per-node", 2, script)
    wait_for(lambda: job.stdout.count("half way") == 2)
    (lab / "go").touch()
    assert job.wait().stdout.count("done\n") == 2


def test_breakpoint_has_a_prompt_line_editing_and_history(lab):
    terminal = lab.terminal()
    script = lab.script("""
        answer = 41
        if RANK == 0:
            breakpoint()
            mark("go")
        await_mark("go")
    """)
    job = lab.start("--nproc-per-node", 2, script, terminal=terminal)
    terminal.await_text("(Pdb)")
    terminal.type("p answer + 2\x7f1")
    terminal.await_text("[default:0] (Pdb) p answer + 1")
    terminal.type("\r")
    terminal.await_text("[default:0] 42\n[default:0] (Pdb)")
    terminal.type("\x1b[A00\r")
    terminal.await_text("[default:0] (Pdb) p answer + 100\n[default:0] 141\n[default:0] (Pdb)")
    terminal.type("c\r")
    assert job.wait().status == 0


def test_the_terminal_is_put_right_after_a_rank_is_killed_at_its_prompt(lab):
    terminal = lab.terminal()
    job = lab.start(lab.script("mark('pid', os.getpid()); breakpoint(); pass"), terminal=terminal)
    terminal.await_text("(Pdb)")
    assert not termios.tcgetattr(terminal.slave)[3] & termios.ECHO
    os.kill(int((lab / "pid").read_text()), signal.SIGKILL)
    job.wait()
    assert termios.tcgetattr(terminal.slave)[3] & termios.ECHO


def test_the_last_screen_holds_no_escape_code_of_the_job(lab):
    job = lab.run("--redirects", 3, lab.script("sys.exit('\\x1b[2J\\x1b]0;title\\x07wiped')"))
    assert "| wiped" in job.stderr
    assert "\x1b" not in job.stderr


def test_a_console_that_stalls_at_the_end_is_told_too(lab):
    job = lab.start(lab.script(FLOOD), 1000, stdout=subprocess.PIPE)
    with job.process.stdout as pipe:
        job.wait()
        assert len(pipe.read()) + int(re.search(r"lost (\d+) bytes", job.stderr)[1]) >= 1000 * 1024


def test_a_character_that_comes_in_two_reads_is_drawn_whole(lab):
    script = lab.script("""
        block = "█".encode()
        os.write(1, b"first " + block[:2])
        await_mark("go")
        os.write(1, block[2:] + b" second " + block[:1])
        await_mark("end")
    """)
    terminal = lab.terminal()
    job = lab.start(script, terminal=terminal)
    terminal.await_text("first")
    (lab / "go").touch()
    terminal.await_text("second")
    assert "[default:0] first █ second" in terminal.rows()
    (lab / "end").touch()
    assert job.wait().log(0).read_bytes() == "first █ second █".encode()[:-2]
