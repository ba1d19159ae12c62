"""A message as text: `VERSION SIGNATURE JSON`. Whatever comes out of the store is checked here."""

import hashlib
import hmac
import json
from collections.abc import Iterable

import msgspec

from .messages import Message

PROTOCOL_VERSION = 1
#: etcd refuses a request of over 1.5 MiB.
LONGEST_MESSAGE = 2**20
_UNSIGNED = "-"


class BadMessage(Exception):
    pass


class IncompatibleNode(BadMessage):
    """Well formed, but from a node that this one can never work with."""


def shows_an_ending(text: str) -> bool:
    """Whether a board that cannot be verified says that its job is over."""
    try:
        return bool(json.loads(text.split(" ", 2)[2])["ending"])
    except (ValueError, RecursionError, LookupError, TypeError):
        return False


class Codec:
    def __init__(self, run_id: str, secret: str | None) -> None:
        self._key = hashlib.sha256(json.dumps([secret, run_id]).encode()).digest() if secret else None

    def encode(self, message: Message) -> str:
        # Not msgspec's JSON, which cannot encode the infinite times and the broken UTF-8 in evidence.
        body = json.dumps(msgspec.to_builtins(message), separators=(",", ":"))
        text = f"{PROTOCOL_VERSION} {self._sign(body)} {body}"
        if len(text) > LONGEST_MESSAGE:
            raise BadMessage(f"a message of {len(text)} bytes is too long for the store")
        return text

    def decode(self, text: str) -> Message:
        if len(text) > LONGEST_MESSAGE or not text.isascii() or text.count(" ") < 2:
            raise BadMessage("it is too long, or not a message of ours")
        version, signature, body = text.split(" ", 2)
        if version != str(PROTOCOL_VERSION):
            kind = IncompatibleNode if version.isdecimal() else BadMessage
            raise kind(f"it is in protocol {version[:9]!r}, and this rankwarden speaks {PROTOCOL_VERSION}")
        if not hmac.compare_digest(signature, self._sign(body)):
            raise IncompatibleNode("its signature does not match; RANKWARDEN_SECRET must be the same on every node")
        try:
            message: Message = msgspec.convert(json.loads(body), Message)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise BadMessage(f"it is malformed: {str(error)[:200]}") from None
        return message

    def first_that_fits(self, forms: Iterable[Message]) -> str:
        """`forms` are versions of one message, longest first."""
        for form in forms:
            try:
                return self.encode(form)
            except BadMessage:
                continue
        raise BadMessage("even its shortest form is too long for the store")

    def _sign(self, body: str) -> str:
        return hmac.new(self._key, body.encode(), hashlib.sha256).hexdigest() if self._key else _UNSIGNED
