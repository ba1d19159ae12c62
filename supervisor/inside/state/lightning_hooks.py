"""The state that a Lightning module and its callbacks put into a checkpoint with hooks of their own."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SAVE, _LOAD = "on_save_checkpoint", "on_load_checkpoint"


def capture(trainer: Any) -> dict[str, object]:
    """The entries that the hooks add or change."""
    if not (owners := _owners(trainer)):
        return {}
    checkpoint = _usual(trainer)
    before, weights = dict(checkpoint), dict(checkpoint["state_dict"])
    for owner, arguments in owners:
        getattr(owner, _SAVE)(*arguments, checkpoint)
    if any(weights.get(name) is not each for name, each in before["state_dict"].items()):
        del before["state_dict"]
    return {name: each for name, each in checkpoint.items() if name not in before or each is not before[name]}


def restore(trainer: Any, entries: dict[str, object]) -> None:
    if entries:
        checkpoint = _usual(trainer) | {name: _copied(each) for name, each in entries.items()}
        for owner, arguments in _owners(trainer):
            getattr(owner, _LOAD)(*arguments, checkpoint)


def _owners(trainer: Any) -> list[tuple[Any, tuple[object, ...]]]:
    """One that saves and never loads has nothing to restore, and its hook may well write files."""
    module = trainer.lightning_module
    found = [*((each, (trainer, module)) for each in trainer.callbacks), (module, ())]
    return [each for each in found if _has_own(each[0], _SAVE) and _has_own(each[0], _LOAD)]


def _has_own(owner: object, hook: str) -> bool:
    name = getattr(getattr(owner, hook), "__qualname__", "")
    return name not in (f"CheckpointHooks.{hook}", f"Callback.{hook}")


def _usual(trainer: Any) -> dict[str, Any]:
    """What a hook may expect to find."""
    return {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "state_dict": trainer.lightning_module.state_dict(),
        "optimizer_states": [each.state_dict() for each in trainer.optimizers],
    }


def _copied(entry: object) -> object:
    """A hook may take items out, and it runs twice."""
    return entry.copy() if isinstance(entry, dict) else entry
