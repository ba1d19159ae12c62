"""Each setting is declared once, as an annotated field. Flags, job file keys and the schema are derived from it."""

import functools
from collections.abc import Mapping

from msgspec import Struct

from .values import Reader


class Key(Struct, frozen=True):
    reader: Reader
    help: str
    short_flag: str | None = None
    #: It is a torchrun flag, so it can be abbreviated or set by a PET_ variable.
    torchrun: bool = False
    #: It describes the script of `run`, so it has no meaning for a job file.
    script_only: bool = False
    flag_only: bool = False
    #: The key that this one is another name for.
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
