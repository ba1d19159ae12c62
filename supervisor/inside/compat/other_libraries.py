"""Private names of Lightning, Transformers, gRPC and SymPy."""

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
GRPC_NATIVE_MODULE = "grpc._cython.cygrpc"


def lightning_chained_handlers(handler: object) -> Any:
    """The signal handlers that Lightning has combined into this one. None if it is not Lightning's."""
    return getattr(handler, "signal_handlers", ()) if type(handler).__name__ == "_HandlersCompose" else None


def redraw_sympy_dummy_index(symbol: Any) -> None:
    """`sympy.core.symbol` draws this number when it is imported, to keep the symbols of different processes apart."""
    symbol.Dummy._base_dummy_index = symbol.Dummy._prng.randint(10**6, 9 * 10**6)
