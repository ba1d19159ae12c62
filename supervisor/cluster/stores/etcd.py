"""etcd v3, through its JSON gateway. Membership is a lease, and whoever holds the `leader` key leads."""

from __future__ import annotations

import base64
import contextlib
import importlib
import json
import math
import time
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .base import LEADER, Emit, Store, StoreUnusable, short_message

_RETRY_PAUSE = 0.2
#: In node timeouts. The board must outlive a lost leader, and last while other nodes try to rejoin.
_BOARD_TTL = 10


def _encoded(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def _decoded(text: str) -> str:
    return base64.b64decode(text).decode(errors="replace")


class EtcdStore(Store):
    def __init__(self, config: Mapping[str, Any], emit: Emit) -> None:
        super().__init__(config, emit)
        prefix = config["options"].get("etcd_prefix", "/rankwarden").rstrip("/")
        self._root = f"{prefix}/{urllib.parse.quote(config['run_id'], safe='')}/"
        # Derived from the node's id, so that a restarted helper can keep using the same lease.
        self._lease = int(self.id, 16)
        self._board_lease: int | None = None
        self._present: set[str] = set()
        self._messages_sent = 0

    def open(self) -> None:
        try:
            self._library = importlib.import_module("etcd3gw")
        except ImportError:
            raise StoreUnusable("the etcd back end needs its client: pip install 'rankwarden[etcd]'") from None
        self._writer, self._lease_client = self._connect(), self._connect()
        while True:
            try:
                address = self.own_address()
                self._join()
                break
            except Exception as error:
                if "SSL" in short_message(error) or "certificate" in short_message(error).lower():
                    raise StoreUnusable(f"TLS failed: {short_message(error)}") from None
                self.emit("waiting", short_message(error))
                time.sleep(_RETRY_PAUSE)
        self.emit("connected", address, False)
        self._follow("shared/", self._on_shared)
        self._follow(f"box/{self.id}/", self._on_mail)

    def renew(self) -> bool:
        try:
            if self._board_lease:
                self._refresh(self._board_lease)
            return self._refresh(self._lease)
        except Exception as error:
            raise ConnectionError(short_message(error)) from None

    def send(self, to: str, text: str) -> None:
        self._messages_sent += 1
        key = f"{'leaders' if to == LEADER else 'box'}/{to}/{self.id}.{time.time_ns()}.{self._messages_sent}"
        self._call_with_retries(self._writer, "/kv/put", self._put(key, text, self._lease))

    def publish(self, text: str) -> None:
        ours = {"key": self._key("shared/leader"), "target": "VALUE", "result": "EQUAL", "value": _encoded(self.id)}
        put = {"request_put": self._put("shared/board", text, self._board_lease or self._lease)}
        self._call_with_retries(self._writer, "/kv/txn", {"compare": [ours], "success": [put]})

    def leave(self) -> None:
        self.closed.set()
        with contextlib.suppress(Exception):
            self._call(self._writer, "/kv/lease/revoke", {"ID": self._lease})

    def _connect(self) -> Any:
        config, options = self.config, self.config["options"]
        client = self._library.Etcd3Client(
            config["host"],
            config["port"],
            options.get("protocol", "http"),
            ca_cert=options.get("ca"),
            cert_key=options.get("key") or options.get("cert"),
            cert_cert=options.get("cert"),
            timeout=max(1.0, config["timeout"] / 4),
            api_path="/v3/",
        )
        # Ignore proxy variables: they are meant for downloads, not for the store.
        client.session.trust_env = False
        return client

    def _key(self, name: str) -> str:
        return _encoded(self._root + name)

    def _range(self, folder: str) -> dict[str, str]:
        return {"key": self._key(folder), "range_end": self._key(folder[:-1] + "0")}

    def _put(self, name: str, text: str, lease: int) -> dict[str, object]:
        return {"key": self._key(name), "value": _encoded(text), "lease": lease}

    def _call(self, client: Any, path: str, body: Mapping[str, object]) -> Any:
        self.operations += 1
        return client.post(client.get_url(path), json=body)

    def _call_with_retries(self, client: Any, path: str, body: Mapping[str, object]) -> Any:
        """Retries until it works or the lease is gone, since etcd may be electing a leader or restarting.

        There is no timeout here: the supervisor kills this process when it has waited long enough.
        """
        while not self.closed.is_set():
            try:
                return self._call(client, path, body)
            except Exception as error:
                if "lease not found" in f"{error} {getattr(error, 'detail_text', '')}":
                    break
                time.sleep(_RETRY_PAUSE)
        return {}

    def _refresh(self, lease: int) -> bool:
        reply = self._lease_client.post(self._lease_client.get_url("/lease/keepalive"), json={"ID": lease})
        # An error reply has no "result", so it raises here and is not mistaken for an expired lease.
        return int(reply["result"].get("TTL", 0)) > 0

    def _join(self) -> None:
        if self.config["resume"] and self.config["was_member"]:
            return
        if not self._refresh(self._lease):
            self._call(self._writer, "/lease/grant", {"ID": self._lease, "TTL": math.ceil(self.config["timeout"])})
        self._call(self._writer, "/kv/put", self._put(f"leaders/members/{self.id}", "", self._lease))

    def _follow(self, folder: str, on_changes: Callable[[Any, dict[str, str | None], bool], None]) -> None:
        """Calls `on_changes` with the whole folder, then with each change. A deleted key has the value None."""

        def follow() -> None:
            client = self._connect()
            while not self.closed.is_set():
                try:
                    for changes, is_full_listing in self._watch(client, folder):
                        on_changes(client, changes, is_full_listing)
                except (OSError, ValueError, LookupError):
                    time.sleep(_RETRY_PAUSE)

        self.in_background(follow)

    def _watch(self, client: Any, folder: str) -> Iterator[tuple[dict[str, str | None], bool]]:
        def name(entry: Mapping[str, str]) -> str:
            return _decoded(entry["key"])[len(self._root + folder) :]

        listing = self._call_with_retries(client, "/kv/range", self._range(folder))
        entries = sorted(listing.get("kvs", ()), key=lambda entry: int(entry["mod_revision"]))
        yield {name(entry): _decoded(entry.get("value", "")) for entry in entries}, True
        request = {"create_request": {**self._range(folder), "start_revision": int(listing["header"]["revision"]) + 1}}
        self.operations += 1
        # The library's own watch hides a broken connection, so it is not used. The read timeout reopens a watch that
        # has long been silent, in case its connection is dead.
        timeouts = (client.timeout, 4 * self.config["timeout"])
        with client.session.post(client.get_url("/watch"), json=request, stream=True, timeout=timeouts) as stream:
            for line in filter(None, stream.iter_lines(chunk_size=None)):
                result = json.loads(line)["result"]
                if result.get("canceled"):
                    return
                if events := result.get("events"):
                    self.operations += 1
                    values = (None if e.get("type") == "DELETE" else _decoded(e["kv"].get("value", "")) for e in events)
                    yield dict(zip((name(event["kv"]) for event in events), values)), False
        raise ConnectionError

    def _on_shared(self, client: Any, changes: dict[str, str | None], is_full_listing: bool) -> None:
        holder = changes.get("leader", None if is_full_listing else "")
        if holder in (None, self.id) and self._board_lease is None:
            self._try_to_lead(client)
        if board := changes.get("board"):
            self.emit("board", board)

    def _try_to_lead(self, client: Any) -> None:
        vacant = {"key": self._key("shared/leader"), "target": "CREATE", "result": "EQUAL", "create_revision": 0}
        claim = {"request_put": self._put("shared/leader", self.id, self._lease)}
        read = {"request_range": {"key": self._key("shared/leader")}}
        reply = self._call_with_retries(
            client, "/kv/txn", {"compare": [vacant], "success": [claim, read], "failure": [read]}
        )
        if _decoded(reply["responses"][-1]["response_range"]["kvs"][0]["value"]) != self.id:
            return
        ttl = math.ceil(_BOARD_TTL * self.config["timeout"])
        self._board_lease = int(self._call_with_retries(client, "/lease/grant", {"TTL": ttl})["ID"])
        boards = self._call_with_retries(client, "/kv/range", {"key": self._key("shared/board")}).get("kvs", ())
        members = self._call_with_retries(client, "/kv/range", self._range("leaders/members/")).get("kvs", ())
        self._present = {_decoded(entry["key"]).rpartition("/")[2] for entry in members}
        self.emit("lead", _decoded(boards[0].get("value", "")) if boards else None, sorted(self._present))
        # Watch messages and members together, so that a node's last report arrives before its `gone` event.
        self._follow("leaders/", self._on_leaders)

    def _on_leaders(self, client: Any, changes: dict[str, str | None], is_full_listing: bool) -> None:
        members = {name[8:]: text for name, text in changes.items() if name.startswith("members/")}
        messages = {f"leaders/{name}": text for name, text in changes.items() if name.startswith(f"{LEADER}/")}
        self._deliver(client, messages)
        gone = (
            self._present - members.keys() if is_full_listing else {node for node in members if members[node] is None}
        )
        self._present = (self._present | members.keys()) - gone
        for node in gone:
            self.emit("gone", node)

    def _on_mail(self, client: Any, changes: dict[str, str | None], is_full_listing: bool) -> None:
        self._deliver(client, {f"box/{self.id}/{name}": text for name, text in changes.items()})

    def _deliver(self, client: Any, messages: Mapping[str, str | None]) -> None:
        names = [name for name in messages if messages[name]]
        if names:
            self.emit("mail", *(messages[name] for name in names))
        # etcd allows at most 128 requests in a transaction.
        for start in range(0, len(names), 100):
            deletions = [{"request_delete_range": {"key": self._key(name)}} for name in names[start : start + 100]]
            self._call_with_retries(client, "/kv/txn", {"success": deletions})
