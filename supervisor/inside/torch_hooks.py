"""Progress and teardown for torch's optimizers, process groups and RPC agent."""

from __future__ import annotations

import os
import sys

from . import channel, destructors, listener, progress, sigterm, stacks, teardown
from .compat.torch import distributed
from .compat.torch.state import has_been_instantiated
from .patching import replace, try_call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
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


class ProcessGroups:
    """Counts and destroys process groups. It reads torch's own counters, so collectives are not slowed."""

    def __init__(self, c10d: Any) -> None:
        self._c10d = c10d
        self._owner = 0
        self._counts: dict[str, int] = {}
        self._earlier_count = 0
        self._world_count = 0
        self._left = False
        set_default = getattr(c10d, distributed.SET_DEFAULT_GROUP)

        def update_default(group: object) -> None:
            try_call(self._on_new_default, group)
            set_default(group)

        replace(c10d, distributed.SET_DEFAULT_GROUP, update_default)
        progress.sources.append(self._progress)
        stacks.details.append(lambda: {"left_group": self._left})
        teardown.steps["rpc"].append(self._destroy)

    def _on_new_default(self, group: object) -> None:
        progress.report()
        self._left = group is None and self._owner == os.getpid()
        if self._left:
            channel.send("left_group", collectives=self._world_count)
        elif group is not None:
            self._owner = os.getpid()
            self._earlier_count, self._counts, self._world_count = (
                self._earlier_count + sum(self._counts.values()),
                {},
                0,
            )
            channel.notice("joined_group")
            listener.start()

    def _progress(self) -> dict[str, object]:
        if self._owner != os.getpid():
            return {}
        for group, name in distributed.named_groups(self._c10d):
            try:
                self._counts[name] = distributed.collectives_begun(group)
            except (RuntimeError, AttributeError):
                continue  # Not every back end counts.
            if group is distributed.default_group(self._c10d):
                self._world_count = self._counts[name]
        return {"collectives": self._earlier_count + sum(self._counts.values()), "world_collectives": self._world_count}

    def _destroy(self) -> None:
        if self._owner == os.getpid() and self._c10d.is_initialized() and not _is_needed_by(destructors.may_use_groups):
            teardown.run_with_timeout(self._c10d.destroy_process_group)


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
        if not distributed.has_rpc_agent(self._api) or _is_needed_by(destructors.may_use_rpc):
            return
        if teardown.is_clean_finish() and not self._peer_has_gone:
            teardown.run_with_timeout(lambda: self._api.shutdown(graceful=True, timeout=_PEERS_LIMIT))
        else:
            teardown.run_with_timeout(lambda: self._api.shutdown(graceful=False))


def _is_needed_by(check: Callable[[], bool]) -> bool:
    """The check walks the whole heap. Skip it after SIGTERM (torchrun runs no destructors then), or for a restart."""
    return not (sigterm.received or teardown.restart_is_waiting) and check()
