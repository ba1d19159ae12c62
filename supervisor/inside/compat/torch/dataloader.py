"""The inside of torch's DataLoader: its iterator, and its protocol with workers."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

#: The function of `signal_module` that a worker calls first, to install torch's native signal handlers.
SET_WORKER_HANDLERS = "_set_worker_signal_handlers"

#: Parameters of the worker's main function.
TASK_QUEUE, RESULT_QUEUE, DONE_EVENT = "index_queue", "data_queue", "done_event"
WORKER_ID, DATASET_KIND = "worker_id", "dataset_kind"
COLLATE_FUNCTION, INIT_FUNCTION = "collate_fn", "init_fn"
#: From 2.14 the dataset comes in a list, which the worker empties in its own process.
_DATASET, _DATASET_HOLDER = "dataset", "dataset_holder"
#: A new worker that is given these again fetches as the dead one would have.
_REPEATABLE = {
    *(TASK_QUEUE, RESULT_QUEUE, DONE_EVENT, WORKER_ID, DATASET_KIND, COLLATE_FUNCTION, INIT_FUNCTION),
    *(_DATASET, _DATASET_HOLDER, "auto_collation", "drop_last", "base_seed", "shared_seed"),
    *("num_workers", "persistent_workers"),
}
#: The `DATASET_KIND` of a dataset with `__getitem__`.
MAP_STYLE = 0


def dataset_of(arguments: dict[str, Any]) -> object:
    """This and the next take the arguments of the worker's main function, by name."""
    return arguments[_DATASET_HOLDER][0] if _DATASET_HOLDER in arguments else arguments.get(_DATASET)


def unknown_parameters(arguments: dict[str, Any]) -> list[str]:
    """These may hold state that dies with a worker."""
    return sorted(arguments.keys() - _REPEATABLE)


def iterator_class(dataloader: Any) -> Any:
    """The iterator of a loader with workers. It takes `torch.utils.data.dataloader`, as `signal_module` does."""
    return dataloader._MultiProcessingDataLoaderIter


def signal_module(dataloader: Any) -> Any:
    return dataloader._utils.signal_handling


def workers_of(iterator: Any) -> list[Any]:
    return getattr(iterator, "_workers", [])


def awaited_worker(iterator: Any) -> Any:
    """The worker that has not yet delivered the iterator's next batch, or None."""
    # An entry is (worker,) until the batch arrives, and then (worker, batch).
    task = getattr(iterator, "_task_info", {}).get(getattr(iterator, "_rcvd_idx", None))
    return workers_of(iterator)[task[0]] if task and len(task) == 1 and not iterator._shutdown else None


def mark_shut_down(iterator: Any) -> None:
    """After this, torch neither stops the workers nor raises an error when they die."""
    if getattr(iterator, "_worker_pids_set", False):
        sys.modules["torch"]._C._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False
    if (pinning_done := getattr(iterator, "_pin_memory_thread_done_event", None)) is not None:
        pinning_done.set()
    iterator._shutdown = True


def error_as_batch(where: str, error: Exception | None = None) -> object:
    """What a worker sends in place of a batch to have the iterator raise. The default is the error being handled."""
    return sys.modules["torch._utils"].ExceptionWrapper(None if error is None else (type(error), error, None), where)
