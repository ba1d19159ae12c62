"""The signals, threads, frames and imports of `compat/cpython`, against the Python that runs this file."""

import atexit
import faulthandler
import importlib.util
import json
import opcode
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import context
from pathlib import Path

from runner import error_of, python, record_calls, run, wait_until

# isort: split
from _rankwarden_probe.compat import cpython
from _rankwarden_probe.compat.cpython import (
    frames,
    importing,
    signals,
    threads,
)

# The package itself


def check_sockets_and_json():
    ours, theirs = cpython.c_socket.socketpair()
    ours.sendmsg([b"x"], [], cpython.c_socket.MSG_NOSIGNAL)
    assert socket.socket(fileno=theirs.detach()).recv(1) == b"x"
    assert cpython.quote_json_string('é"\n') == json.dumps('é"\n')


def check_exit_hooks():
    ran = []
    getattr(atexit, cpython.CLEAR_HOOKS)()
    assert getattr(atexit, cpython.COUNT_HOOKS)() == 0
    atexit.register(ran.append, 1)
    assert getattr(atexit, cpython.COUNT_HOOKS)() == 1
    getattr(atexit, cpython.RUN_HOOKS)()
    assert ran == [1]


def check_the_finalizer_table():
    ran, watched = [], set()
    weakref.finalize(watched, ran.append, "original")
    *_, entry = getattr(weakref.finalize, cpython.FINALIZER_TABLE).values()
    assert entry.func == ran.append
    entry.func = lambda text: ran.append("replaced")
    del watched
    assert ran == ["replaced"]


# signals


def check_signal_handlers():
    seen, (reader, writer) = [], os.pipe2(os.O_NONBLOCK)
    signals.set_handler(signals.ASK_SIGNAL, handler := lambda signum, frame: seen.append(signum))
    signals.set_wakeup_fd(writer, warn_on_full_buffer=False)
    signal.raise_signal(signals.ASK_SIGNAL)
    assert signals.get_handler(signals.ASK_SIGNAL) is handler
    assert seen == list(os.read(reader, 9)) == [signals.ASK_SIGNAL]
    faulthandler.register(signals.DUMP_SIGNAL, writer, all_threads=False)
    signal.raise_signal(signals.DUMP_SIGNAL)
    assert b"check_signal_handlers" in os.read(reader, 9999)


def check_that_signal_calls_the_c_module_with_plain_numbers():
    sets, gets = record_calls(signals.c_signal, "signal"), record_calls(signals.c_signal, "getsignal")
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.getsignal(signal.SIGTERM)
    assert (sets, gets) == ([(signal.SIGTERM, signals.c_signal.SIG_DFL)], [(signal.SIGTERM,)])
    assert type(sets[0][1]) is int


# threads


def check_raw_threads():
    lock, ids = threads.allocate_lock(), []
    lock.acquire()
    assert threads.count_other_threads() == 0
    started = threads.start_new_thread(lambda: (ids.append(threads.get_ident()), lock.acquire()), ())
    wait_until(lambda: ids == [started])
    assert threads.count_other_threads() == 1
    assert started not in threads.thread_objects()
    with (again := threads.RLock()), again:
        assert threads.thread_objects()[threads.get_ident()] is threading.current_thread()


def check_interrupt_main():
    seen = []
    signal.signal(signal.SIGINT, lambda signum, frame: seen.append(signum))
    assert threads.c_thread.interrupt_main is threads.interrupt_main
    threads.interrupt_main()
    wait_until(lambda: seen == [signal.SIGINT])


def check_the_native_id():
    threads.set_native_id(threading.main_thread(), 12345)
    assert threading.main_thread().native_id == 12345


def check_that_python_waits_for_threads_before_exit_hooks():
    patch = f"threading.{threads.WAIT_FOR_THREADS} = lambda: print(1)"
    assert python(f"import atexit, threading; atexit.register(print, 2); {patch}").stdout.split() == ["1", "2"]


def check_the_hook_for_a_threads_error():
    seen = []
    setattr(threading, threads.MAKE_THREAD_ERROR_HOOK, lambda: lambda thread: seen.append(sys.exc_info()[0]))
    (thread := threading.Thread(target=lambda: 1 / 0)).start()
    thread.join()
    assert seen == [ZeroDivisionError]


def check_where_an_idle_executor_waits():
    with ThreadPoolExecutor(1) as executor:
        thread = executor.submit(threads.get_ident).result()
        wait_until(lambda: frames.current_frames()[thread].f_code.co_name == threads.EXECUTOR_LOOP)


# frames


def check_that_get_frame_adds_no_frame():
    assert frames.get_frame().f_code is check_that_get_frame_adds_no_frame.__code__


def check_the_bottom_of_the_stack():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text("import traceback; print(traceback.extract_stack()[0].name)")
        commands = ([sys.executable, "job.py"], [sys.executable, "-m", "job"])
        names = [subprocess.check_output(each, cwd=folder, text=True).strip() for each in commands]
    assert tuple(names) == frames.SCRIPT_ENTRY_POINTS


def check_whether_an_exception_is_being_handled():
    assert frames.may_be_handling_exception(threads.get_ident()) == (sys.version_info < (3, 10))
    try:
        raise SystemExit
    except SystemExit:
        assert frames.may_be_handling_exception(threads.get_ident())


def check_the_exception_of_another_thread():
    with ThreadPoolExecutor(1) as executor:
        try:
            raise KeyError
        except KeyError as error:
            seen = executor.submit(frames.exception_in, threads.get_ident()).result()
            assert seen is (error if sys.version_info >= (3, 10) else None)


def check_the_names_on_a_line():
    thing = type("Thing", (), {"item": lambda self: frames.names_on_line(frames.get_frame(1))})()
    names = thing.item() or sys.later
    assert names == ["thing", "item"]


def check_the_names_of_a_call():
    thing = type("Thing", (), {"item": lambda self, _: frames.names_of_call(frames.get_frame(1))})()
    assert thing.item(sys) == ["thing", "item", *["sys"] * (sys.version_info < (3, 11))]


def check_the_current_instruction():
    def name_in(frame):
        return opcode.opname[frames.current_opcode(frame)]

    assert name_in((lambda: frames.get_frame())()).startswith(frames.RETURNS)
    assert next(map(name_in, [frames.get_frame()])).startswith(frames.CALLS_AND_LOOP_ENDS)
    endless = compile("while True:\n    x = 1", "", "exec")
    assert any(opcode.opname[each].startswith(frames.CALLS_AND_LOOP_ENDS) for each in endless.co_code[::2])


def check_the_parts_of_a_with_statement():
    seen = {}

    def note(where):
        caller = frames.get_frame(2)
        seen[where] = frames.has_enter_ahead(caller, header), frames.is_calling_exit_in_3_9(caller)

    class Manager:
        def __init__(self):
            note("before")

        def __enter__(self):
            pass

        def work(self):
            note("body")

        def __exit__(self, *error):
            note("exit")

    header = range(frames.get_frame().f_lineno + 1, frames.get_frame().f_lineno + 2)
    with (manager := Manager()):
        manager.work()
    assert seen == {"before": (True, False), "body": (False, False), "exit": (False, sys.version_info < (3, 10))}


# importing


def check_that_imports_go_through_the_replaced_functions():
    loads, finds = (record_calls(importing.bootstrap, name) for name in (importing.LOAD, importing.FIND))
    for name in (importing.LOAD, importing.FIND):
        importing.replace_in_importlib(name, getattr(importing.bootstrap, name))
    by_name = record_calls(importing.bootstrap, importing.IMPORT_BY_NAME)
    __import__("colorsys")
    importlib.import_module("sched")
    importlib.util.find_spec("wave")
    assert [spec.name for (spec,) in loads] == ["colorsys", "sched"]
    assert [each[0] for each in finds] == ["colorsys", "sched", "wave"]
    assert by_name == [("sched", None, 0)]


def check_importlibs_frames():
    load = getattr(importing.bootstrap, importing.LOAD)
    importing.replace_in_importlib(importing.LOAD, lambda spec: load(spec))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "fails.py").write_text("import traceback; raise ValueError(traceback.extract_stack())")
        sys.path.insert(0, folder)
        error = error_of(lambda: __import__("fails"))
    assert not any("importlib" in each.filename for each in traceback.extract_tb(error.__traceback__))
    (stack,) = error.args
    assert stack[-2].name == importing.RUN_MODULE_CODE
    assert all(each.filename.startswith(importing.IMPORTLIB_FILES) for each in stack[-5:-1])
    assert [each.name for each in stack].count(importing.LOAD) == 2


def check_the_outermost_frame_of_an_import():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "looks.py").write_text("import inspect; stack = [each.frame for each in inspect.stack()]")
        sys.path.insert(0, folder)
        stack = __import__("looks").stack
    (outermost,) = [each for each in stack if importing.is_import_of("looks", each)]
    assert outermost.f_back is sys._getframe()


def check_that_warnings_skip_a_frame_marked_as_importlibs():
    with warnings.catch_warnings(record=True) as caught:
        importing.as_importlib(lambda function: function())(lambda: warnings.warn("text", stacklevel=2))
    assert caught[0].filename == __file__


def check_names_of_modules():
    assert importing.resolve_name("c", "a.b", 2) == "a.c"
    assert importing.package_of(vars(context)) == "multiprocessing"
    halves = (importing.bootstrap, importing.external)
    assert {name for name, module in sys.modules.items() if module in halves} == {
        *filter(importing.is_importlib, sys.modules)
    }
    assert importing.external.PathFinder in sys.meta_path
    assert importing.external.spec_from_file_location is importlib.util.spec_from_file_location


def check_an_unlisted_import():
    before = set(sys.modules)
    assert importing.import_unlisted("wave").open
    assert set(sys.modules) == before


run(globals())
