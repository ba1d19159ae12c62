"""Whether kept state fits in memory."""


def fits(needed: int, available: int, limit: int) -> bool:
    """The job may still grow. It is left as much again as the state takes, or else a quarter of the limit."""
    return needed <= 0 or needed + min(needed, limit // 4) <= available
