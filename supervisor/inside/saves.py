"""Recognising a save, and a training step, from the stack. The supervisor uses the same tables."""

from __future__ import annotations

from .compat import other_libraries
from .compat.torch import CHECKPOINT_FOLDER, SAVE_FRAMES, STEP_FRAMES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType

_LIGHTNING = other_libraries.LIGHTNING_FOLDERS
_ANYWHERE = ("",)

#: By a function's name, parts of the paths of the files in which it is a save.
_SAVES: dict[str, tuple[str, ...]] = {
    "save": (
        "/torch/serialization.py",
        "/torch/jit/",
        "/torch/export/",
        "/safetensors/",
        "/accelerate/",
        CHECKPOINT_FOLDER,
        *_LIGHTNING,
    ),
    "export": ("/torch/onnx/",),
    "save_file": ("/safetensors/",),
    "save_model": ("/safetensors/", "/transformers/", "/accelerate/"),
    "save_state": ("/transformers/", "/accelerate/"),
    "save_state_dict": (CHECKPOINT_FOLDER,),
    "async_save": (CHECKPOINT_FOLDER,),
    "save_pretrained": _ANYWHERE,
    "save_checkpoint": ("/deepspeed/", *_LIGHTNING),
    **SAVE_FRAMES,
    **other_libraries.SAVE_FRAMES,
}
#: The same for functions that only a training step calls. Collectives are left out, since checkpoints use them too.
_STEPS: dict[str, tuple[str, ...]] = {
    "backward": ("/torch/autograd/__init__.py",),
    "__next__": ("/torch/utils/data/dataloader.py",),
    "training_step": ("/transformers/trainer.py",),
    **STEP_FRAMES,
}
#: The same for functions that run the model only to record it, often between two files of a checkpoint.
_RECORDINGS: dict[str, tuple[str, ...]] = {
    "trace": ("/torch/jit/",),
    "trace_module": ("/torch/jit/",),
    "export": ("/torch/export/",),
}


def is_save(file: str, function: str) -> bool:
    return function in _SAVES and any(part in file for part in _SAVES[function])


def is_step(file: str, function: str) -> bool:
    return function in _STEPS and any(part in file for part in _STEPS[function])


def in_save(frame: FrameType | None) -> bool:
    return any(is_save(each.f_code.co_filename, each.f_code.co_name) for each in walk_stack(frame))


def in_step(frame: FrameType | None) -> bool:
    places = [(each.f_code.co_filename, each.f_code.co_name) for each in walk_stack(frame)]
    is_recording = any(part in file for file, function in places for part in _RECORDINGS.get(function, ()))
    return not is_recording and any(is_step(file, function) for file, function in places)


def walk_stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back
