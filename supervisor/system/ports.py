"""Free TCP ports that stay free until the job binds them."""

import errno
import functools
import random
import socket

from . import procfs, shortage


class Port:
    """A port that no other rankwarden in this network namespace will choose until it is released.

    We do not bind it, since the job may bind without SO_REUSEADDR. It is below the kernel's ephemeral range, so
    only a program that asks for this exact number can take it.
    """

    def __init__(self) -> None:
        self._claim: socket.socket | None = None
        for number in _candidates():
            if self._try_claim(number) and not is_taken(number):
                self.number = number
                return
            self.release()
        raise OSError(errno.EADDRINUSE, "no TCP port is free")

    def release(self) -> None:
        if self._claim:
            self._claim.close()

    def _try_claim(self, number: int) -> bool:
        try:
            self._claim = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            self._claim.bind(f"\0rankwarden-port-{number}")
        except OSError as error:
            # With no descriptor free it goes unclaimed. A port that is lost costs only a free retry.
            return shortage.is_shortage(error)
        return True


def _candidates() -> list[int]:
    lowest_automatic = int((procfs.read("/proc/sys/net/ipv4/ip_local_port_range").split() or [b"32768"])[0])
    # Stay below 29400 and 29500, torch's defaults, and Kubernetes' node ports above them.
    ceiling = min(lowest_automatic, 29400)
    return random.sample(range(20000, ceiling) if ceiling > 21000 else range(20000, 65536), 200)


def is_taken(port: int) -> bool:
    """Whether binding the port on all addresses, as torch's store does, would fail."""
    for family, address in ((socket.AF_INET, ""), (socket.AF_INET6, "::")):
        try:
            shortage.with_spare_descriptor(functools.partial(_bind, family, address, port))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return True
    return False


def _bind(family: int, address: str, port: int) -> None:
    with socket.socket(family) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((address, port))
