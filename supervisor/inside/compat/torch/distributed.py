"""The inside of `torch.distributed`: the store, process groups and RPC."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

#: In `rendezvous`: (hostname, port, rank, world_size, timeout, ...) -> the TCPStore.
CREATE_STORE = "_create_c10d_store"
#: In `rendezvous`: () -> whether CREATE_STORE makes rank 0 a client too.
USES_LAUNCHERS_STORE = "_torchelastic_use_agent_store"
#: In `distributed_c10d`: what `init_process_group` calls for an iterator of (store, rank, world size).
RENDEZVOUS = "rendezvous"
#: In `distributed_c10d`: called with the new default group, and with None when that is destroyed.
SET_DEFAULT_GROUP = "_update_default_pg"
#: The first parameters of `init_process_group`.
JOIN_PARAMETERS = ("backend", "init_method", "timeout", "world_size")
#: In `rpc.api`: the first call of a graceful `shutdown` after all peers have reached it.
AFTER_RPC_BARRIER = "_delete_all_user_and_unforked_owner_rrefs"

_WORLD = "_world"
#: The module, object and attribute that hold the default group.
DEFAULT_GROUP_ATTRIBUTE = ("torch.distributed.distributed_c10d", _WORLD, "_default_pg")


def named_groups(c10d: Any) -> list[tuple[Any, str]]:
    return list(getattr(c10d, _WORLD).pg_names.items())


def default_group(c10d: Any) -> Any:
    return getattr(c10d, _WORLD).default_pg


def collectives_begun(group: Any) -> Any:
    """A count that torch keeps anyway. Raises RuntimeError or AttributeError for a back end that has none."""
    return group._get_sequence_number_for_group()


def peer_of_transfer(caller: FrameType) -> tuple[int | None, int | None]:
    """From the frame of `isend`, `irecv` or the like: the peer's global rank, and from 2.6 its rank in the group."""
    if not caller.f_code.co_filename.endswith("/distributed_c10d.py"):
        return None, None
    values, name = caller.f_locals, "dst" if "send" in caller.f_code.co_name else "src"
    return values.get(name), values.get(f"group_{name}")


def has_rpc_agent(api: Any) -> bool:
    return bool(api._is_current_rpc_agent_set())
