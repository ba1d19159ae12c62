"""Our own processes' channels lose nothing when the reader is away for long."""

import asyncio
import math
import socket

from rankwarden.runtime.link import Link
from rankwarden.runtime.processes.probe_client import ProbeClient
from rankwarden.system import procfs


def test_the_link_keeps_what_does_not_fit():
    sender, receiver = Link.pair()
    for number in range(5000):
        sender.send(number=number)
    assert sender.has_unsent
    received = []
    while sender.flush() or (message := receiver.receive()):
        received.append(message["number"])
    assert received == list(range(5000))


def test_the_guardian_sees_the_latest_fence_before_it_has_read_anything():
    supervisor, guardian = Link.pair()
    for moment in range(5000):
        supervisor.set_fence(moment)
    assert guardian.fence == 4999
    supervisor.set_fence(None)
    assert guardian.fence == math.inf


def test_orders_wait_for_a_probe_that_does_not_read():
    async def exchange():
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        client = ProbeClient(ours, procfs.info_of(1), None)
        for number in range(5000):
            client.order("stacks", number)
        with theirs:
            received = [await asyncio.get_running_loop().sock_recv(theirs, 64) for _ in range(5000)]
        client.close()
        return received

    assert asyncio.run(asyncio.wait_for(exchange(), 60)) == [b"stacks %d" % number for number in range(5000)]
