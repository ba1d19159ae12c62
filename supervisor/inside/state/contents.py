"""All that one rank keeps: its parts, the random generators, and gradients that are still being accumulated."""

from __future__ import annotations

import contextlib
import json
import sys

from .. import progress
from . import generators
from .arrays import Array, CannotKeep
from .parts import Optimizer, Part
from .tree import Encoder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping
    from typing import Any

#: A keyword argument cannot be mistaken for these.
GENERATORS, GRADIENTS = "rankwarden:generators", "rankwarden:gradients"


class Contents:
    def __init__(self, parts: Mapping[str, Part]) -> None:
        self.parts = parts
        self.signature = {name + path: text for name, part in parts.items() for path, text in part.signature().items()}
        self.signature_text = json.dumps(self.signature)
        self._optimizers: list[Optimizer] = []
        self._hooks: list[Any] = []
        #: The indices of the optimizers that have made a step since the last commit.
        self._stepped: set[int] = set()
        self._has_been_read = False
        #: Called before each optimizer's step.
        self.before_step: Callable[[], None] = lambda: None
        for part in parts.values():
            if isinstance(part, Optimizer):
                self.watch(part.thing)

    def watch(self, optimizer: Any) -> None:
        # Accelerate and Lightning wrap the optimizer that has the hooks.
        optimizer, index = getattr(optimizer, "optimizer", optimizer), len(self._optimizers)
        compiler, cuda = sys.modules["torch"].compiler, sys.modules["torch"].cuda

        def before_step(*arguments: object) -> None:
            # torch.compile traces this hook, and it must add nothing to the graph.
            if compiler.is_compiling():
                return
            # Waiting would spoil the capture, and the graph's replays are steps that we do not hear of.
            if cuda.is_initialized() and cuda.is_current_stream_capturing():
                self._stepped.discard(index)
            else:
                self._stepped.add(index)
                self.before_step()

        self._hooks.append(optimizer.register_step_pre_hook(before_step))
        self._optimizers.append(Optimizer(optimizer))

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def forget_steps(self) -> None:
        self._stepped.clear()

    def read(self) -> tuple[dict[str, object], list[Array]]:
        """The tree of each part by its name, and the arrays that those refer to."""
        encoder, before = Encoder(), None if self._has_been_read else progress.collectives_begun()
        states = {name: part.state() for name, part in self.parts.items()}
        if before is not None and progress.collectives_begun() != before:
            raise CannotKeep("a state_dict calls a collective, and ranks do not always copy the same steps")
        self._has_been_read = True
        states |= {GRADIENTS: self._pending_gradients(), GENERATORS: generators.capture()}
        return {name: encoder.encode(state, name) for name, state in states.items()}, encoder.arrays

    def _pending_gradients(self) -> dict[tuple[int, int], object]:
        return {
            (index, number): parameter.grad
            for index, optimizer in enumerate(self._optimizers)
            if index not in self._stepped
            for number, parameter in enumerate(optimizer.tensors())
            if parameter.grad is not None
        }

    def restore_gradients(self, gradients: Mapping[tuple[int, int], Any]) -> None:
        parameters = [each.tensors() for each in self._optimizers]
        for (index, number), gradient in gradients.items():
            if index < len(parameters):
                parameters[index][number].grad = gradient.to(parameters[index][number].device)

    def fixed_until_next_step(self) -> set[int]:
        """The addresses of the GPU's tensors that only a step is to change, if we are sure to hear of that step."""
        found = []
        for optimizer in (self._optimizers[index] for index in self._stepped):
            found += optimizer.tensors()
            found += [each for state in optimizer.thing.state.values() for each in state.values()]
        on_gpus = (each for each in found if getattr(each, "is_cuda", False))
        return {(each.to_local() if hasattr(each, "to_local") else each).data_ptr() for each in on_gpus}


@contextlib.contextmanager
def without_gradients() -> Iterator[None]:
    """Also outside inference mode, whose tensors could not be written to later."""
    with contextlib.ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        yield
