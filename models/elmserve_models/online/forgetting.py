"""Notices that the labels disagree with the past, and chooses how much of the past to forget."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from elmserve_models.arrays import Array
from elmserve_models.head.classes import LABELED, RETIRED
from elmserve_models.head.rectifier import Rectifier
from elmserve_models.online.contributions import ReadVectors
from elmserve_models.online.fading import halvings
from elmserve_models.online.online_head import OnlineHead
from elmserve_models.online.records import Kind
from elmserve_models.online.samples import latest_of_each_class
from elmserve_models.tuning.policy import Policy
from elmserve_models.tuning.result import ChangePoint, Fades, Tuning
from elmserve_models.tuning.sample import SAMPLE_SIZE, Sample, folds_of
from elmserve_models.tuning.verdicts import evidence_of_drop, verdicts_since

# Log Bayes factors. A steady stream passes x about once in e^x labels, or less often.
SUSPECTED, CONFIRMED = 11.0, 10.0
CONTRADICTED = 2.0
FEWEST_AGREEING = 5
FIRM_ERRORS = 1 / 3
PICKED_ACCURACY = 0.03
PRESENT_GROWTH = 1.5  # after a change, the head retunes whenever the new labels grow by this
MOST_HALVINGS = 20
FEWEST_BETWEEN_FADES = 20


def is_due(model: OnlineHead) -> bool:
    head, table = model.head, model.examples
    tuning, half_life = head.tuning, (head.tuning.policy or Policy()).forgetting
    if head.estimate.change()[0] > SUSPECTED * tuning.redundancy:
        return True
    if not (tuning.changes or isinstance(half_life, int)):
        return False
    serials = table["serial"][table.of_kind(Kind.TRUE)]
    new = np.count_nonzero(serials >= tuning.serial)
    if isinstance(half_life, int) and new >= max(half_life / 2, FEWEST_BETWEEN_FADES):
        return True
    present = np.count_nonzero(serials >= tuning.present)
    grown = (
        bool(tuning.changes)
        and present > PRESENT_GROWTH * (present - new)
        and present < 2 * SAMPLE_SIZE
    )
    return bool(grown) or not all(_stands(model, change) for change in tuning.changes)


def chosen(model: OnlineHead, policy: Policy, sample: Sample, read: ReadVectors) -> Tuning:
    """The head's tuning, with this policy and the changes and fades that the examples call for."""
    changes = [change for change in model.head.tuning.changes if _stands(model, change)]
    if new := _new_change(model, sample):
        changes.append(new)
    fades: Fades = {}
    if policy.forgetting == "auto":
        if changes:
            outdated = _outdated(model, changes[-1], _fades(changes[:-1]), read)
            changes[-1] = changes[-1].model_copy(update={"outdated": outdated})
        fades = _fades(changes)
    elif policy.forgetting != "off":
        fades = _by_age(model, policy.forgetting)
    update = {"policy": policy, "changes": tuple(changes), "fades": fades}
    return model.head.tuning.model_copy(update=update)


def _new_change(model: OnlineHead, sample: Sample) -> ChangePoint | None:
    """A burst counts once, or one hard scene would pass for a change."""
    estimate, table = model.head.estimate, model.examples
    records = sample.records[np.isin(sample.records["serial"], estimate.later["serial"])]
    repeated_error = records["was_right"] == 0
    repeated_error[_first_of_each_group(records)] = False
    repeats = records["serial"][repeated_error | ~_starts_a_burst(records)]
    later = estimate.later[~np.isin(estimate.later["serial"], repeats)]
    evidence, serial = replace(estimate, later=later).change(step=1.03)
    if evidence < CONFIRMED or not len(rows := np.flatnonzero(table["serial"] == serial)):
        return None
    teaching, until = table.standing(int(rows[0])).teaching, model.head.serial
    witnesses = _witnesses(model, serial, until)
    return ChangePoint(
        serial=serial,
        version=teaching.version,
        time=teaching.time,
        until=until,
        witnesses=witnesses,
    )


def _witnesses(model: OnlineHead, start: int, stop: int) -> int:
    """The labels between these serials that the head did not foresee, as the classes now are."""
    table = model.examples
    rows = table.of_kind(Kind.TRUE) & (table["serial"] >= start) & (table["serial"] < stop)
    rows &= (table["answer"] != table["label"]) & ~table["suspect"]
    labels, answers = (
        model.layout.columns(table[name][rows].tolist()) for name in ("label", "answer")
    )
    return int(np.count_nonzero((labels != answers) & (answers != RETIRED)))


def _stands(model: OnlineHead, change: ChangePoint) -> bool:
    """Not once most of the labels that showed it are undone, relabeled, erased or merged away."""
    if (
        change.serial <= 0
        or model.base_rows + np.count_nonzero(model.examples["serial"] < change.serial) == 0
    ):
        return False
    return 2 * _witnesses(model, change.serial, change.until) >= change.witnesses


def _fades(changes: list[ChangePoint]) -> Fades:
    fades: dict[int, tuple[tuple[int, int], ...]] = {}
    for change in changes:
        for class_id, times in change.outdated.items():
            fades[class_id] = (*fades.get(class_id, ()), (change.serial, times))
    return fades


def _outdated(
    model: OnlineHead, change: ChangePoint, earlier: Fades, read: ReadVectors
) -> dict[int, int]:
    """By class id, the halvings that leave its past with less weight than half a label."""
    table, head, layout = model.examples, model.head, model.layout
    rows, base = np.flatnonzero(table.of_kind(Kind.TRUE)), head.sample
    is_new = table["serial"][rows] >= change.serial
    current = halvings(earlier, table["label"][rows], table["serial"][rows]) == 0
    base = base.take(halvings(earlier, base.labels, base.records["serial"]) == 0)
    present, past = (
        latest_of_each_class(model, own, old, SAMPLE_SIZE // 2, read)
        for own, old in ((rows[is_new], Sample()), (rows[~is_new & current], base))
    )
    present, past = (own.take(_starts_a_burst(own.records)) for own in (present, past))
    outdated = _contradicted(model, present, past)
    if isinstance(head, Rectifier):
        # Its CNN keeps the classes, so all can go. But labels that are all mistakes were picked.
        foreseen = verdicts_since(table.columns, change.serial)["right"]
        outdated[:] = outdated.any() or foreseen.sum() > PICKED_ACCURACY * len(foreseen) + 1
    times = np.minimum(np.ceil(np.log2(2 * layout.tally[LABELED] + 2)), MOST_HALVINGS)
    ids = model.unmerged.class_table.ids
    columns = zip(ids, layout.columns(ids).tolist(), strict=True)
    return {i: int(times[column]) for i, column in columns if outdated[column]}


def _contradicted(model: OnlineHead, present: Sample, past: Sample) -> Array:
    """The classes on which a head of the new labels and a head of the old ones firmly disagree.

    That parts a new rule from a new camera or a run of hard cases, where the past is still true.
    """
    head, width = model.head, len(model.layout.ids)
    if min(len(present), len(past)) < 2 or width < 2:
        return np.zeros(width, bool)
    new, old = (
        (head.layer(own.features).astype(np.float64), model.layout.columns(own.labels.tolist()))
        for own in (present, past)
    )
    penalty = head.ridge / head.usual_weight

    def count(columns: Array) -> Array:
        return np.bincount(columns, minlength=width)

    # The old head must be sure of what are now its errors: picked mistakes are near misses.
    _, on_new = _firm_answers(*old, new[0], width, penalty)
    errors = on_new.columns != new[1]
    sure = count(on_new.columns[errors & on_new.firm])
    overruled = sure >= np.maximum(FIRM_ERRORS * count(on_new.columns[errors]), 2)

    held_out, on_old = _firm_answers(*new, old[0], width, penalty)
    counts = [
        count(own)
        for labels, (columns, firm) in ((new[1], held_out), (old[1], on_old))
        for own in (labels, labels[(columns == labels) | ~firm])
    ]
    # A class needs new labels that agree with each other before its old ones can go.
    agreeing = count(new[1][held_out.columns == new[1]]) >= FEWEST_AGREEING
    return overruled & agreeing & (evidence_of_drop(*counts) > CONTRADICTED)


class _Answers(NamedTuple):
    columns: Array
    firm: Array  # with a wider margin than a quarter of the right held-out answers


def _firm_answers(
    h: Array, labels: Array, others: Array, width: int, penalty: float
) -> tuple[_Answers, _Answers]:
    """From ridge regression on `h` alone: for each of its rows held out, and for `others`."""
    y, inverse = (
        labels[:, None] == np.arange(width),
        np.linalg.inv(h @ h.T + penalty * np.eye(len(h))),
    )
    dual = inverse @ y
    held_out, scores = y - dual / inverse.diagonal()[:, None], others @ (h.T @ dual)

    def margins(scores: Array) -> Array:
        return np.ptp(np.partition(scores, -2, axis=1)[:, -2:], axis=1)

    right = held_out.argmax(axis=1) == labels
    firm = np.quantile(margins(held_out)[right], 0.25) if right.any() else np.inf
    own, other = (
        _Answers(part.argmax(axis=1), margins(part) > firm) for part in (held_out, scores)
    )
    return own, other


def _by_age(model: OnlineHead, half_life: int) -> Fades:
    """Age is counted in a class's own labels, so one that gets none keeps what it has."""
    table, layout, ids = model.examples, model.layout, model.unmerged.class_table.ids
    true = table.of_kind(Kind.TRUE)
    serials, columns = table["serial"][true], layout.columns(table["label"][true].tolist())
    shares = layout.tally[LABELED] / max(layout.tally[LABELED].sum(), 1)
    fades = {}
    for class_id, column in zip(ids, layout.columns(ids).tolist(), strict=True):
        latest_first = np.sort(serials[columns == column])[::-1]
        step = max(math.ceil(half_life * shares[column]), 1)
        if len(bounds := latest_first[step - 1 :: step][:MOST_HALVINGS]):
            fades[class_id] = tuple((serial, n + 1) for n, serial in enumerate(bounds.tolist()))
    return fades


def _first_of_each_group(records: Array) -> Array:
    return np.unique(folds_of(records), return_index=True)[1]


def _starts_a_burst(records: Array) -> Array:
    return np.diff(folds_of(records), prepend=0) != 0
