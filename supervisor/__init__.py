"""A process-lifecycle supervisor for multi-worker ML jobs.

The functions here are for a job's own scripts. All are optional, and harmless with no supervisor.
"""

__all__ = ["ready"]


def ready() -> None:
    """Say that this process is ready, for a role with `ready = { notify = true }`."""
    from .inside.channel import announce_ready

    announce_ready()
