"""Packs a call's items into as few request bodies as the server's limits allow."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import orjson

from elmserve.client.results import ElmserveError


class Column(NamedTuple):
    """A field of the body that has one value for each item."""

    name: str
    values: Any
    encode: Callable[[Any], bytes]


class Batch(NamedTuple):
    start: int
    length: int
    body: bytes


def pack(
    columns: Sequence[Column], fields: Mapping[str, Any], max_items: int, max_bytes: int
) -> Iterator[Batch]:
    """Encodes lazily, so that a folder larger than memory streams through."""

    def body(items: list[list[bytes]]) -> bytes:
        lists = {
            column.name: orjson.Fragment(b"[%b]" % b",".join([item[place] for item in items]))
            for place, column in enumerate(columns)
        }
        return orjson.dumps({**fields, **lists})

    room = max_bytes - len(body([]))
    items: list[list[bytes]] = []
    start = size = 0
    for index in range(len(columns[0].values)):
        try:
            item = [column.encode(column.values[index]) for column in columns]
        except (OSError, TypeError, ValueError) as error:
            raise ElmserveError(f"Item {index}: {error}", item=index) from error
        item_size = sum(map(len, item)) + len(item)
        if items and (len(items) == max_items or size + item_size > room):
            yield Batch(start, len(items), body(items))
            items, start, size = [], index, 0
        items.append(item)
        size += item_size
    if items:
        yield Batch(start, len(items), body(items))
