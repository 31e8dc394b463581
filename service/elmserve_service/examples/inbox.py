"""Kept predictions that wait for a label. They change no model, so they need no lock or version."""

import secrets
import threading
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from elmserve_models.arrays import Array
from elmserve_models.errors import ConflictError
from elmserve_models.online.records import Example, Label, Teaching, text_key
from elmserve_models.online.table import ExampleTable
from elmserve_service.examples.blobs import Blobs, in_the_store
from elmserve_service.state.errors import StoreUnavailableError

# Those that a caller asked to keep are never dropped: past the bound, more are refused.
MOST_ASKED = 10_000
# Those that the `inbox` setting captured make way for newer ones.
MOST_CAPTURED = 2_000
CAPTURED_SECONDS = 30 * 24 * 3600
# Begins each record's name.
ASKED, CAPTURED = "item:asked:", "item:captured:"


class Arrival(NamedTuple):
    id: str
    features: Array
    backbone_id: str
    picture: bytes | None
    name: str | None
    source: str | None
    asked: bool
    picked: bool  # for being doubtful, so that its label is no fair sample


class Inbox:
    """No blob is named after an id, which is a hash of the content: SQLite can leave copies of a
    name behind. So an item that is kept again is stored again, and the next reader drops the spare.
    """

    def __init__(self, blobs: Blobs) -> None:
        self.blobs = replace(blobs, store=blobs.aside, archive=None)
        self._store = blobs.aside
        self._names: dict[int, str] = {}  # each known item's record, by its key
        self._table = ExampleTable()
        self._syncing = threading.Lock()

    def table(self) -> ExampleTable:
        """As it is in the store now."""
        table, _, spares = self._sync()
        with suppress(StoreUnavailableError):  # Then the next reader tries.
            self._delete(spares)
        return table

    def keep(self, arrivals: Sequence[Arrival]) -> None:
        """An item that is here already stays as it is, unless it is now asked for."""
        latest = {arrival.id: arrival for arrival in sorted(arrivals, key=lambda a: a.asked)}
        self._check_room({text_key(arrival.id) for arrival in latest.values() if arrival.asked})
        writes, pictures = dict[str, bytes | None](), dict[str, bytes]()
        for serial, arrival in enumerate(latest.values()):
            picture = self.blobs.new_picture_name() if arrival.picture else ""
            teaching = Teaching(
                *(0, serial, round(time.time(), 6), secrets.token_hex(10)),
                picture=picture,
                source=arrival.source,
                name=arrival.name,
                correction=arrival.picked,
                inbox=True,
            )
            record = msgspec.msgpack.encode(Example(arrival.id, (teaching,), (Label(0),)))
            writes[(ASKED if arrival.asked else CAPTURED) + teaching.vectors] = record
            writes[teaching.features_blob] = _packed(arrival.features, arrival.backbone_id)
            pictures |= {picture: arrival.picture} if arrival.picture else {}
        with self.blobs.uploading(pictures) as used:
            self._store.put(writes | in_the_store(pictures))
            used.update(pictures)

    def features(self, teachings: Sequence[Teaching], backbone_id: str) -> list[Array | None]:
        """None for an item that has gone, or whose features are another backbone's."""
        stored = self._store.get([teaching.features_blob for teaching in teachings])
        parts = ((value or b"").partition(b" ") for value in stored)
        return [
            np.frombuffer(data, np.float32) if own == backbone_id.encode() else None
            for own, _, data in parts
        ]

    def renew(self, teaching: Teaching, features: Array, backbone_id: str) -> None:
        self._store.put({teaching.features_blob: _packed(features, backbone_id)})
        if not any(self._store.get([prefix + teaching.vectors for prefix in (ASKED, CAPTURED)])):
            self._store.put({teaching.features_blob: None})  # It was erased meanwhile.

    def drop(self, keys: Collection[int]) -> None:
        _, names, spares = self._sync()
        self._delete([*spares, *(names[key] for key in keys if key in names)])

    def trim(self, taught: ExampleTable) -> None:
        """Drops what has since been taught, and what is past the bounds."""
        table, names, spares = self._sync()
        captured = [key for key, name in names.items() if name.startswith(CAPTURED)]
        rows = np.fromiter(table.rows_of(captured).values(), np.int64)
        rows = rows[np.argsort(-table["time"][rows])]
        old = time.time() - table["time"][rows] > CAPTURED_SECONDS
        expired = rows[old | (np.arange(len(rows)) >= MOST_CAPTURED)]
        learned = np.isin(table["key"], taught["key"][taught["kind"] > 0])
        keys = [*table["key"][expired].tolist(), *table["key"][learned].tolist()]
        self._delete([*spares, *(names[key] for key in keys)])

    def _check_room(self, wanted: set[int]) -> None:
        if not wanted or len(self._store.names(ASKED)) + len(wanted) <= MOST_ASKED:
            return
        _, names, spares = self._sync()
        self._delete(spares)
        asked = {key for key, name in names.items() if name.startswith(ASKED)}
        if len(asked | wanted) > max(MOST_ASKED, len(asked)):
            raise ConflictError(
                f"The inbox is full, at {MOST_ASKED:,} items: label some, or erase them with "
                "DELETE /examples?inbox=true."
            )

    def _sync(self) -> tuple[ExampleTable, dict[int, str], list[str]]:
        """The items, their records' names, and those of spare records. It reads what is new."""
        with self._syncing:
            listed = set(self._store.names("item:"))
            names = {key: name for key, name in self._names.items() if name in listed}
            records = self._read(listed.difference(names.values()))
            again = {text_key(example.id) for example in records.values()} & names.keys()
            records |= self._read([names.pop(key) for key in again])
            examples, spares = dict[int, Example](), []
            for name, example in sorted(records.items(), key=_precedence):
                if names.setdefault(key := text_key(example.id), name) == name:
                    examples[key] = example
                else:
                    spares.append(name)
            gone = self._names.keys() - names.keys()
            self._table, self._names = self._table.changed(examples, gone, frozenset()), names
            return self._table, names, spares

    def _read(self, names: Collection[str]) -> dict[str, Example]:
        return {
            name: msgspec.msgpack.decode(value, type=Example)
            for name, value in zip(names, self._store.get(list(names)), strict=True)
            if value
        }

    def _delete(self, names: Collection[str]) -> None:
        if teachings := [example.teachings[0] for example in self._read(names).values()]:
            # Pictures first: without its record, one could never be found again.
            self.blobs.delete([teaching.picture for teaching in teachings if teaching.picture])
            self._store.put(dict.fromkeys([*names, *(t.features_blob for t in teachings)]))


def _precedence(record: tuple[str, Example]) -> tuple[bool, float, str]:
    """Every replica must keep the same record of an item, or each would drop another's."""
    name, example = record
    return name.startswith(CAPTURED), example.teachings[0].time, name


def _packed(features: Array, backbone_id: str) -> bytes:
    return b"%b %b" % (backbone_id.encode(), features.astype(np.float32).tobytes())
