"""Progress and teardown for torch's optimizers, CUDA graphs and RPC agent."""

from __future__ import annotations

import sys

from . import channel, destructors, listener, progress, teardown
from .compat.torch import distributed
from .compat.torch.state import has_been_instantiated
from .patching import replace, replace_method

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

#: How long a rank that ends without `rpc.shutdown()` goes on serving the peers that are still at work.
_PEERS_LIMIT = 5.0


def watch_optimizers(module: Any) -> None:
    torch, has_optimizer = sys.modules["torch"], False

    def after_step(optimizer: object, arguments: object, keywords: object) -> None:
        # torch.compile traces this hook, and it must add nothing to the graph.
        if not hasattr(torch.compiler, "is_compiling") or not torch.compiler.is_compiling():
            progress.count_step()

    def expects_steps() -> dict[str, object]:
        nonlocal has_optimizer
        if not has_optimizer:
            kinds = [module.Optimizer]
            for kind in kinds:
                kinds += kind.__subclasses__()
            has_optimizer = any(map(has_been_instantiated, kinds))
        return {"expects_steps": has_optimizer}

    module.register_optimizer_step_post_hook(after_step)
    progress.sources.append(expects_steps)


def watch_graphs(graphs: Any) -> None:
    """Replaying a CUDA graph runs its steps and collectives, and moves none of torch's counts."""
    torch = sys.modules["torch"]

    def before_replay(graph: object) -> None:
        if not hasattr(torch.compiler, "is_compiling") or not torch.compiler.is_compiling():
            progress.count_replay()

    replace_method(graphs.CUDAGraph, "replay", before_replay)


class RpcAgent:
    def __init__(self, api: Any) -> None:
        self._api = api
        self._peer_has_gone = False
        after_barrier = getattr(api, distributed.AFTER_RPC_BARRIER)

        def notify_then_continue() -> None:
            channel.notice("winding_down")
            after_barrier()

        replace(api, distributed.AFTER_RPC_BARRIER, notify_then_continue)
        listener.orders["peer_gone"] = self._on_peer_gone
        teardown.steps["rpc"].insert(0, self._shut_down)

    def _on_peer_gone(self) -> None:
        self._peer_has_gone = True

    def _shut_down(self) -> None:
        """An agent that outlives the interpreter aborts the process if a call is in flight."""
        if not distributed.has_rpc_agent(self._api) or teardown.is_needed_by(destructors.may_use_rpc):
            return
        if teardown.is_clean_finish() and not self._peer_has_gone:
            teardown.run_with_timeout(lambda: self._api.shutdown(graceful=True, timeout=_PEERS_LIMIT))
        else:
            teardown.run_with_timeout(lambda: self._api.shutdown(graceful=False))
