"""Declare a setting once, as an annotated field; flags, job files and the schema all read that."""

import functools
from collections.abc import Mapping

from msgspec import Struct

from .values import Reader


class Key(Struct, frozen=True):
    reader: Reader
    help: str
    short_flag: str | None = None
    #: The name of a torchrun flag, which takes prefixes and a PET_ variable.
    torchrun: bool = False
    #: It describes the script of `run`, so it has no meaning for a job file.
    script_only: bool = False
    flag_only: bool = False
    #: A second spelling of another key.
    alias_of: str | None = None


@functools.cache
def keys_of(table: type[Struct]) -> Mapping[str, Key]:
    return {
        name: annotation.__metadata__[0]
        for name, annotation in table.__annotations__.items()
        if hasattr(annotation, "__metadata__")
    }


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")
