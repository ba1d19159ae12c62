"""Private names of Lightning, TorchMetrics, Transformers, torchdata, gRPC, Rich and SymPy."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

LIGHTNING_FOLDERS = ("/lightning/", "/pytorch_lightning/", "/lightning_fabric/")
#: By a function's name, parts of the paths of the files in which it saves a checkpoint.
SAVE_FRAMES = {
    "_save_checkpoint": ("/transformers/", *LIGHTNING_FOLDERS),
    "_save_topk_checkpoint": LIGHTNING_FOLDERS,
    "_save_last_checkpoint": LIGHTNING_FOLDERS,
}
#: The method of Transformers' Trainer that has the whole loop. It gets `resume_from_checkpoint` by keyword.
TRAINER_LOOP = "_inner_training_loop"
#: In Lightning's `loops.fit_loop`: the classes whose `run` is all of training, and whose `advance` is one batch.
FIT_LOOP, EPOCH_LOOP = "_FitLoop", "_TrainingEpochLoop"
#: The methods of FIT_LOOP that run first, once a checkpoint has been loaded, and last.
FIT_LOOP_BEGINS, FIT_LOOP_ENDS = "on_run_start", "on_run_end"
_NOTE_RANK = 'rank_zero_only.rank = getattr(rank_zero_only, "rank", {})'
#: By module: the line with which it notes the rank as it is imported.
RANK_LINES = {
    "lightning.fabric.utilities.rank_zero": _NOTE_RANK.format("_get_rank() or 0"),
    "lightning_fabric.utilities.rank_zero": _NOTE_RANK.format("_get_rank() or 0"),
    "torchmetrics.utilities.prints": _NOTE_RANK.format('int(os.environ.get("LOCAL_RANK", 0))'),
}
#: By module: the line with which it draws from `random` as it is imported, and how many bits.
DRAWING_LINES = {"rich.style": ("_id_generator = count(getrandbits(24))", 24)}
GRPC_NATIVE_MODULE = "grpc._cython.cygrpc"


def lightning_chained_handlers(handler: object) -> Any:
    """The signal handlers that Lightning has combined into this one. None if it is not Lightning's."""
    return getattr(handler, "signal_handlers", ()) if type(handler).__name__ == "_HandlersCompose" else None


def has_iterator(stateful_loader: Any) -> bool:
    return stateful_loader._iterator is not None


def train_loader_of(fit_loop: Any) -> Any:
    return fit_loop._combined_loader


def progress_of(fit_loop: Any) -> Any:
    return fit_loop.state_dict()


def restore_progress(fit_loop: Any, progress: Any) -> None:
    """Sets the counters of Lightning's loops, without the corrections that it makes when it resumes."""
    fit_loop.load_state_dict(progress)
    epoch_loop = fit_loop.epoch_loop
    for loop in (fit_loop, epoch_loop, epoch_loop.val_loop):
        loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False


def redraw_sympy_dummy_index(symbol: Any) -> None:
    """`sympy.core.symbol` draws this number when it is imported, to keep the symbols of different processes apart."""
    symbol.Dummy._base_dummy_index = symbol.Dummy._prng.randint(10**6, 9 * 10**6)
