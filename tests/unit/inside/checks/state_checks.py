"""Processes, logging, bytecode, finalization and memory of `compat/cpython`, on the Python that runs this."""

import ast
import asyncio
import contextvars
import ctypes
import functools
import gc
import importlib.util
import io
import json
import locale
import logging
import multiprocessing
import os
import platform
import random
import subprocess
import sys
import sysconfig
import tempfile
import warnings
from multiprocessing import context, resource_tracker

from runner import changed_names, error_of, python, record_calls, run

# isort: split
from _rankwarden_probe.compat.cpython import (
    bytecode,
    finalization,
    logs,
    memory,
    process_state,
    processes,
    threads,
)

# processes


def check_that_subprocess_starts_programs_in_one_method():
    calls = record_calls(subprocess.Popen, processes.START_PROGRAM)
    subprocess.run(["true"])
    assert len(calls) == 1


def check_the_resource_tracker():
    reader, writer = os.pipe()
    processes.use_parents_tracker(resource_tracker, writer)
    calls = record_calls(processes.tracker_of(resource_tracker), processes.TRACKER_SEND)
    resource_tracker.register("/name", "semaphore")
    resource_tracker.unregister("/name", "semaphore")
    assert calls == [("REGISTER", "/name", "semaphore"), ("UNREGISTER", "/name", "semaphore")]
    assert resource_tracker.getfd() == writer
    assert b"UNREGISTER" in os.read(reader, 9999)


def check_the_start_method():
    assert processes.chosen_start_method(vars(context)) == ""
    assert processes.CHOSEN_CONTEXT in multiprocessing.get_start_method.__code__.co_names
    multiprocessing.set_start_method("spawn")
    assert processes.chosen_start_method(vars(context)) == "spawn"


def check_that_no_process_starts_while_main_is_imported():
    from multiprocessing import spawn

    setattr(multiprocessing.current_process(), processes.IS_IMPORTING_MAIN, True)
    assert "bootstrapping phase" in str(error_of(lambda: spawn.get_preparation_data("name")))


def check_a_process_with_our_own_launcher():
    class Process(context.SpawnProcess):
        pass

    class Launcher:
        sentinel = 0

        def __init__(self, process):
            if (child := os.fork()) == 0:
                os._exit(processes.child_main_of(process)(os.pipe()[0]))
            launched.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    launched = []
    processes.set_launcher(Process, Launcher)
    Process(target=lambda: sys.exit(7 if multiprocessing.parent_process().is_alive() else 1)).start()
    assert launched == [7]


# logs


def check_adding_a_logger():
    top, leaf = logging.getLogger("a"), logging.getLogger("a.b.c")
    table = logs.logger_table(top.manager)
    assert [logs.is_logger(table[name]) for name in ("a", "a.b")] == [True, False]
    middle = logging.Logger("a.b")
    assert middle.isEnabledFor(logging.INFO)
    logs.add_logger(middle)
    assert (leaf.parent, logging.getLogger("a.b"), middle.parent) == (middle, middle, top)
    assert not middle.isEnabledFor(logging.INFO)
    top.level = logging.INFO
    logs.clear_level_caches(top.manager)
    assert middle.isEnabledFor(logging.INFO)


def check_loggings_globals():
    logging.addLevelName(15, "CHATTY")
    assert (vars(logging)[logs.LEVEL_TO_NAME][15], vars(logging)[logs.NAME_TO_LEVEL]["CHATTY"]) == ("CHATTY", 15)
    handler = logging.Handler()
    assert vars(logging)[logs.ALL_HANDLERS][-1]() is handler
    module, name = logs.LOGGING_LOCK.split(".")
    assert isinstance(vars(sys.modules[module])[name], threads.RLock)


def check_loggings_start_time():
    before = logging.makeLogRecord({}).relativeCreated
    logs.reset_start_time(logging)
    assert 0 <= logging.makeLogRecord({}).relativeCreated < before


def check_warning_filters():
    assert logs.FIRST_FILTERS is warnings.filters
    assert (logs.FILTERS_VERSION in vars(warnings)) == (sys.version_info >= (3, 14))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for action in (bool, bool, logs.note_filters_changed):
            action()
            warnings.warn("text", stacklevel=1)
    assert len(caught) == 2


# process_state


def check_the_state_of_the_process():
    os.environ["NAME"] = "value"
    assert process_state.raw_variables(os.environ) is process_state.raw_variables(os.environb)
    assert process_state.raw_variables(os.environ)[b"NAME"] == b"value"
    assert process_state.c_locale.setlocale(process_state.c_locale.LC_ALL) == locale.setlocale(locale.LC_ALL)
    assert process_state.c_io.FileIO is io.FileIO
    (variable := contextvars.ContextVar("name")).set(1)
    assert process_state.copy_context()[variable] == 1


def check_how_random_draws_from_the_system():
    calls = record_calls(random, process_state.RANDOMS_URANDOM)
    random.SystemRandom().random()
    assert calls


def check_globals_that_are_computed_at_first_use():
    uses = {platform: platform.uname, sysconfig: sysconfig.get_config_vars, tempfile: tempfile.mktemp}
    for module, use in uses.items():
        importlib.reload(module)
        tempfile.tempdir = "/tmp"
        expected = vars(module).keys() & process_state.LAZY_GLOBALS[module.__name__]
        assert changed_names(vars(module), use) == expected != set(), module


# bytecode


def check_the_syntax_tree_and_the_profiler():
    tree = compile("import os", "", "exec", bytecode.c_ast.PyCF_ONLY_AST)
    assert type(tree.body[0]) is bytecode.c_ast.Import is ast.Import
    profiler = bytecode.Profiler()
    profiler.enable(subcalls=False, builtins=False)
    json.dumps(1)
    profiler.disable()
    assert json.dumps.__code__ in [entry.code for entry in profiler.getstats()]


def check_the_wrappers_of_functions():
    wrapped = [wrap(python) for wrap in (classmethod, staticmethod, functools.cache)]
    assert tuple(type(each).__name__ for each in (*wrapped, python)) == bytecode.FUNCTION_TYPES
    assert all((getattr(each, "__wrapped__", None) or each.__func__) is python for each in wrapped)


def check_reading_instructions():
    def code_of(body):
        return compile(f"def function(a):\n {body}", "", "exec").co_consts[0]

    for body, expected in (("a()", True), ("a.b()", True), ("with a: pass", True), ("a.b = None", False)):
        assert bytecode.makes_calls(code_of(body)) == expected, body
    for body in ("try: yield\n finally: a()", "with a: yield", "yield from a", "yield a"):
        assert bytecode.may_run_on_close(code_of(body)) == (body != "yield a"), body
    assert [bytecode.stores_global(code_of("global b; b = c"), name) for name in "bc"] == [True, False]
    for body in ("'torch' in sys.modules", "sys.modules.get('torch')", "sys.modules['torch']", "modules['torch']"):
        assert bytecode.keys_looked_up_in_modules(code_of(f"return {body}")) == {"torch"}, body


# finalization


def check_unfreezing_single_objects():
    first, second = [], []
    gc.freeze()
    finalization.unfreeze([first, 1])
    assert [id(each) in set(map(id, gc.get_objects())) for each in (first, second)] == [True, False]


def check_that_a_finalizer_runs_once():
    ran = []
    thing = type("Thing", (), {"__del__": lambda self: ran.append(1)})()
    finalization.call_finalizer(thing)
    assert ran == [1]
    del thing
    assert ran == [1]


def check_suspended_generators():
    async def asynchronous():
        await asyncio.sleep(0)
        yield

    generator, coroutine, stream = (each for each in [1]), asyncio.sleep(0), asynchronous()
    assert set(map(type, (generator, coroutine, stream))) == set(finalization.GENERATOR_TYPES)
    for each in (generator, coroutine, stream):
        (stream.asend(None) if each is stream else each).send(None)
        assert finalization.suspended_frame(each)
    list(generator)
    assert finalization.suspended_frame(generator) is None
    assert finalization.suspended_frame(each for each in [1]) is None


def check_kinds_of_objects():
    assert isinstance(ctypes.CDLL(None).getpid, finalization.NativeFunction)
    assert finalization.is_file_type(io.TextIOWrapper) and not finalization.is_file_type(str)
    assert finalization.has_file_finalizer(io.TextIOWrapper)
    assert finalization.has_file_finalizer(type("File", (io.RawIOBase,), {}))
    assert not finalization.has_file_finalizer(type("File", (io.RawIOBase,), {"__del__": print}))


def check_skipping_a_module_at_exit():
    code = """
import ctypes, gc, os, weakref
from _rankwarden_probe.compat.cpython import finalization

class Says(str):
    def __del__(self, write=os.write):
        write(1, self.encode())

class Skips:
    def __del__(self):
        modules = finalization.find_modules_to_clear(gc.get_objects(), self.newest)
        finalization.skip_clearing(modules, self.ids)

modules = [sys.modules.setdefault(name, type(sys)(name)) for name in ("cleared", "skipped", "newest")]
ctypes.pythonapi.Py_IncRef(ctypes.py_object(modules))
cleared, skipped, newest = modules
cleared.value, skipped.value, newest.value = Says("cleared"), Says("skipped"), Skips()
newest.value.newest, newest.value.ids = weakref.ref(newest), {id(skipped)}
finalization.exit_with(7)
"""
    done = python(code)
    assert (done.returncode, done.stdout, done.stderr) == (7, "cleared", ""), done


# memory


def check_that_counters_follow_their_containers():
    # Without counters the check is still right, but compares every name of every library at each import.
    assert memory.has_counters == (sys.version_info < (3, 14))
    containers = mapping, sequence, members = {"a": 1}, [1], {1}
    places = memory.numbers(map(memory.counter_of, containers))
    for index, change in enumerate((lambda: mapping.update(a=2), lambda: sequence.append(2), lambda: members.add(2))):
        before = memory.read_counters(places, containers)
        change()
        assert [each for each in range(3) if memory.read_counters(places, containers)[each] != before[each]] == [index]


def check_reading_many_counters_at_once():
    if memory.has_counters:
        containers = sorted(({"a": 1}, [1, 2], {1, 2, 3}, vars(os)), key=id)
        places = memory.numbers(map(memory.counter_of, containers))
        assert memory.reader_of(places)() == memory.read_counters(places, containers)


def check_classes():
    kind = type("Kind", (), {})
    assert (memory.is_heap_type(kind), memory.is_heap_type(int)) == (True, False)
    contents = memory.dict_of_class(kind)
    kind.name = 1
    assert (type(contents), contents["name"]) == (dict, 1)


def check_the_native_environment():
    os.putenv("NAME", "value")
    assert b"NAME=value" in memory.native_environment()


run(globals())
