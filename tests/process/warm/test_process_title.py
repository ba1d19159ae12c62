"""What `ps` shows of a warm rank."""

LOOKS_LAST = """
    import ctypes, os
    libc = ctypes.CDLL(None)
    # C's exit handlers run after Python has freed its modules. The command has to outlive them too.
    libc.strdup.restype = ctypes.c_void_p
    command = libc.strdup(b"cat /proc/%d/cmdline > title" % os.getpid())
    libc.__cxa_atexit(libc.system, ctypes.c_void_p(command), None)
"""


def test_its_command_line_stays_whole_until_it_has_exited(lab):
    script = lab.file("job.py", LOOKS_LAST)
    titles = []
    for start in ("cold", "warm"):
        job = lab.run("--start", start, script)
        assert (job.status, job.events("process_started")[0]["start"]) == (0, start)
        titles.append((lab / "title").read_bytes())
    assert titles[1] == titles[0] and script.encode() in titles[0]
