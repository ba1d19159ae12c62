"""This node's own addresses."""

import contextlib
import functools
import ipaddress
import socket
from collections.abc import Iterable

import psutil

from .shortage import with_spare_descriptor


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def interface_towards(addresses: Iterable[str]) -> str | None:
    """The interface that routes to the first numeric address among these, loopback last. Uses no DNS, sends nothing."""
    for address in sorted(addresses, key=is_loopback):
        with contextlib.suppress(OSError, ValueError):
            if name := with_spare_descriptor(functools.partial(_interface_towards, address)):
                return name
    return None


def _interface_towards(address: str) -> str | None:
    family = socket.AF_INET if ipaddress.ip_address(address).version == 4 else socket.AF_INET6
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        own = probe.getsockname()[0].partition("%")[0]
    for name, assigned in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == own for each in assigned):
            return name
    return None
