"""A rank's health: what `rank_health.jsonl` holds, and what nodes send each other to compare their ranks."""

from msgspec import Struct


class Sample(Struct, frozen=True, array_like=True):
    """One rank at one time. It is stored as an array, so a new field goes last. None is unknown."""

    rank: int
    step: int | None = None
    #: Bytes, with its descendants.
    memory: int | None = None
    #: Percent of a core since the last sample, with its descendants.
    cpu: float | None = None
    #: Steps a second.
    rate: float | None = None
    #: The share of the time for which other ranks kept it waiting.
    waited: float | None = None
    #: Percent of the time for which its GPUs were busy.
    gpu: float | None = None
    gpu_memory: int | None = None
    #: `memory` less the pages of mapped files, which grow as a data set is read and which the kernel can drop.
    allocated: int | None = None


class NodeHealth(Struct, frozen=True, kw_only=True):
    """One line of the file."""

    #: Seconds since 1970.
    time: float
    #: How long a time the samples stand for.
    seconds: float
    attempt: int
    node: int
    #: By role.
    samples: dict[str, list[Sample]]


class GroupTrack(Struct, frozen=True, array_like=True):
    """A rank's count of the collectives that it has begun in one process group."""

    key: str
    size: int
    #: By tick. The first is a count, and the rest are increases, which keeps messages short.
    begun: list[int]
    #: A bit for each tick at which the rank had gone on with its work since the last of them, and so was not waiting.
    gone_on: int = 0
    #: It may span the stages of a pipeline, which wait for each other by design.
    spans_stages: bool = False


class Track(Struct, frozen=True, array_like=True):
    """Where a rank was at each of a run of ticks."""

    role: str
    rank: int
    #: Its steps, or for want of those its collectives. In the form of `GroupTrack.begun`.
    done: list[int]
    #: Empty if it has no process group, or none whose counts can be compared.
    groups: list[GroupTrack]
    #: The keys of the groups in which it sends or receives. Their counts differ between healthy ranks.
    with_transfers: list[str]
    #: The mean time from a tick until it had read its counts.
    delay: float


class NodeTracks(Struct, frozen=True, kw_only=True):
    node: int
    host: str
    #: Its monotonic clock as it answered, and how far ahead of the first node's it takes that to be.
    now: float
    offset: float
    tracks: list[Track]
