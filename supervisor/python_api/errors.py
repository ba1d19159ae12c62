"""What `launch` and `start` raise."""


class LaunchError(ValueError):
    """The job was refused, and none of it was started."""


class LostValue(Exception):
    """Stands in `Result.values` for a return value that could not be brought back. Its text says why."""
