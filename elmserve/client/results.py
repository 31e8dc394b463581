"""What the client returns and raises."""

from collections.abc import Sequence
from datetime import datetime
from typing import Self

from msgspec import Struct


class Score(Struct, frozen=True, gc=False):
    label: str
    probability: float


class Prediction(Struct, omit_defaults=True, repr_omit_defaults=True):
    label: str
    confidence: float
    top: list[Score]
    version: int = -1
    head: str = ""
    novelty: float | None = None
    original_label: str | None = None
    changed: bool | None = None
    features: list[float] | None = None
    logits: list[float] | None = None


class Predictions(Struct):
    version: int
    head: str
    predictions: list[Prediction]


class Receipt(Struct, frozen=True):
    """The server's answer to one /partial-fit request."""

    version: int
    update_id: str | None
    learned: int
    pseudo_labeled: int
    skipped: int
    new_classes: list[str]
    method: str
    replayed: bool


class Taught(Receipt, frozen=True):
    """One `partial_fit` call, summed over its requests. `update_id` is the last one's."""

    update_ids: list[str]

    @classmethod
    def of(cls, receipts: Sequence[Receipt]) -> Self:
        update_ids = [receipt.update_id for receipt in receipts if receipt.update_id]
        return cls(
            version=receipts[-1].version,
            update_id=update_ids[-1] if update_ids else None,
            learned=sum(receipt.learned for receipt in receipts),
            pseudo_labeled=sum(receipt.pseudo_labeled for receipt in receipts),
            skipped=sum(receipt.skipped for receipt in receipts),
            new_classes=[name for receipt in receipts for name in receipt.new_classes],
            method=receipts[-1].method,
            replayed=all(receipt.replayed for receipt in receipts),
            update_ids=update_ids,
        )


class Limits(Struct, frozen=True):
    body_bytes: int
    images: int
    rows: int
    values: int


class Learned(Struct, frozen=True, kw_only=True):
    """What the head, or the rectifier, knows."""

    classes: list[str] = []
    counts: dict[str, float] = {}
    features: int | None = None
    hidden: int | None = None
    ridge: float | None = None
    accuracy: float | None = None
    method: str | None = None


class Model(Learned, frozen=True, kw_only=True):
    version: int
    bundle: str
    backbone: str | None = None
    device: str | None = None
    precision: str | None = None
    rectifier: Learned
    limits: Limits


class Update(Struct, frozen=True, kw_only=True):
    version: int
    update_id: str | None
    time: datetime
    kind: str
    target: str
    learned: int
    pseudo_labeled: int
    skipped: int
    classes: list[str]
    method: str | None
    undone: bool
    undoable: bool
    accuracy: float | None


class UpdatePage(Struct):
    updates: list[Update]
    next: int | None


class Change(Struct):
    version: int


class ElmserveError(Exception):
    """A refusal or a failure, in the server's own words where it gave any.

    `status` is the HTTP status, or None if no answer came or nothing was sent. `item` is the
    index, in the caller's input, of the item at fault. `taught` is what a `partial_fit` that had
    to be split had already learned.
    """

    def __init__(self, message: str, status: int | None = None, item: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.item = item
        self.taught: Taught | None = None
