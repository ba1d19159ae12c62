"""The private parts of `multiprocessing` and `subprocess`. The caller passes in the modules."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

#: The method of `subprocess.Popen` that forks and executes the program.
START_PROGRAM = "_execute_child"
#: The method of the resource tracker that every register and unregister goes through: (command, name, type).
TRACKER_SEND = "_send"
#: The attribute of a multiprocessing context that is set once a start method has been chosen.
CHOSEN_CONTEXT = "_actual_context"
#: Set on the current process while a child imports the main module. Starting a process then raises an error.
IS_IMPORTING_MAIN = "_inheriting"


def tracker_of(resource_tracker: Any) -> Any:
    return resource_tracker._resource_tracker


def use_parents_tracker(resource_tracker: Any, descriptor: int) -> None:
    tracker_of(resource_tracker)._fd = descriptor


def chosen_start_method(context_namespace: dict[str, Any]) -> str:
    """Empty if none has been chosen. It takes the globals of `multiprocessing.context`."""
    return getattr(getattr(context_namespace.get("_default_context"), CHOSEN_CONTEXT, None), "_name", "")


def set_launcher(process_class: Any, launcher: Any) -> None:
    """Have `start()` call `launcher(process)`, which returns an object like `multiprocessing.popen_fork.Popen`."""
    process_class._Popen = staticmethod(launcher)


def child_main_of(process: Any) -> Any:
    """The method that runs a process in its child. It takes the parent's sentinel, and returns the exit status."""
    return process._bootstrap
