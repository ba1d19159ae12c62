"""This node's own addresses."""

import contextlib
import ipaddress
import socket
from collections.abc import Iterable


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def interface_towards(addresses: Iterable[str]) -> str | None:
    """The interface that routes to the first numeric address among these. Uses no DNS and sends nothing."""
    import psutil

    for address in addresses:
        with contextlib.suppress(OSError):
            family, *_, target = socket.getaddrinfo(address, 9, flags=socket.AI_NUMERICHOST)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(target)
                own = probe.getsockname()[0].partition("%")[0]
            for name, assigned in psutil.net_if_addrs().items():
                if any(each.address.partition("%")[0] == own for each in assigned):
                    return name
    return None
