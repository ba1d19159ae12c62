"""Requeues a job whose batch script has died with its node. This runs in the guardian of another node, and blocks.

Under --no-kill, Slurm removes the dead node and leaves the job running, with no script to end it.
"""

import os
import socket
import time

from . import controller, queries
from .requeue import requeue, say

_POLL_INTERVAL = 3.0
_CONNECT_TIMEOUT = 3.0
#: Beyond SlurmdTimeout, since the controller pings its nodes only now and then.
_MARGIN = 180.0


def requeue_if_lost(batch_port: int, limit: int) -> None:
    """Only Slurm's word counts, because it may be this node that is cut off from a healthy job."""
    address, deadline = os.environ.get("SLURM_LAUNCH_NODE_IPADDR"), None
    while address and (deadline is None or time.monotonic() < deadline):
        job = next(iter(controller.components(controller.PATIENCE)), None)
        if job is None or not job.is_running or not job.batch_host:
            return
        if job.batch_host not in job.nodes:
            if not (job.may_requeue and requeue(job.name, f", which has lost {job.batch_host}", limit)):
                say(f"cancelling job {job.name}: its batch script was on {job.batch_host}, which is lost")
                controller.answer_to(["scancel", job.name], controller.PATIENCE)
            return
        if _is_up(address, batch_port):
            return
        if deadline is None:
            say(f"{job.batch_host}, which runs the batch script, does not answer; waiting for Slurm to notice")
            timeout = queries.node_timeout_in(controller.answer_to(queries.CONFIG, 0))
            deadline = time.monotonic() + timeout + _MARGIN
        if controller.is_stopped_within(_POLL_INTERVAL):
            return


def _is_up(address: str, port: int) -> bool:
    try:
        socket.create_connection((address, port), _CONNECT_TIMEOUT).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return True
