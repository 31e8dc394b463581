"""Picks the examples that a head holds out to tune itself."""

from collections.abc import Sequence

import numpy as np

from elmserve_models.arrays import Array
from elmserve_models.head.classes import RETIRED
from elmserve_models.online.contributions import ReadVectors, contributions, partners
from elmserve_models.online.online_head import OnlineHead
from elmserve_models.online.records import Kind, text_key
from elmserve_models.tuning.near_copies import with_bursts_grouped
from elmserve_models.tuning.sample import RECORD, SAMPLE_SIZE, Sample, vector_key


def sample_of(model: OnlineHead, rows: Sequence[int] | Array, read: ReadVectors) -> Sample:
    """These examples, which have true labels, ready to be held out."""
    table = model.examples
    keys = table["key"][rows].tolist()
    found = contributions(table, keys)
    found |= contributions(table, partners(c.own for c in found.values()) - found.keys())
    records, blobs = np.zeros(len(keys), RECORD), []
    for name in ("serial", "group", "was_right", "suspect", "halvings"):
        records[name] = table[name][rows]
    cells = []
    for key in keys:
        own, partner = found[key].own, found[key].partner
        other, teaching = partner or own, own.teaching
        (label, share), (other_label, other_share) = own.label.shares[0], other.label.shares[0]
        mine, theirs = (
            t.mixed_with[2] if partner and t.mixed_with else 1 for t in (teaching, other.teaching)
        )
        # Within a group, the partner's own record brings its row.
        apart = teaching.group is None or teaching.group != other.teaching.group
        targets = [
            [mine * share, (1 - mine) * other_share],
            [(1 - theirs) * share, theirs * other_share],
        ]
        weights = [found[key].gram.weight, apart * found[text_key(other.id)].gram.weight]
        cells.append(([label, other_label], weights, targets))
        mixtures = [teaching.second_blob, other.teaching.second_blob] if partner else []
        blobs.append([teaching.features_blob, *mixtures])
    if not keys:
        return Sample()
    records["labels"], records["weights"], records["targets"] = zip(*cells, strict=True)
    matrix = read([name for names in blobs for name in names])
    vectors = np.split(matrix, np.cumsum([len(names) for names in blobs])[:-1])
    records["key"] = [vector_key(vector[0]) for vector in vectors]
    return Sample(records, tuple(vectors))


def tuning_sample(model: OnlineHead, read: ReadVectors) -> Sample:
    base, means = model.head.sample, model.unmerged.base_means
    # Rows that have faded only through their class's mean cannot be held out.
    base = base.take(~np.isin(base.labels, means.ids[means.halvings > 0]))
    rows = np.flatnonzero(model.examples.of_kind(Kind.TRUE))
    return latest_of_each_class(model, rows, base, SAMPLE_SIZE, read)


def latest_of_each_class(
    model: OnlineHead, rows: Array, base: Sample, size: int, read: ReadVectors
) -> Sample:
    """Among these examples and `base`, with the rest of their groups. Bursts become groups."""
    table = model.examples
    serials, suspect, ids = (
        np.concatenate([old, table[name][rows]])
        for name, old in (
            ("serial", base.records["serial"]),
            ("suspect", base.records["suspect"]),
            ("label", base.labels),
        )
    )
    distinct, places = np.unique(ids, return_inverse=True)
    classes = np.where(suspect, RETIRED, model.layout.columns(distinct.tolist())[places])
    order = np.lexsort((-serials, classes))
    age_in_class = np.arange(len(order)) - np.searchsorted(classes[order], classes[order])
    turns = np.lexsort((-serials[order], age_in_class))
    chosen = np.sort(order[turns[:size]])
    own = rows[chosen[chosen >= len(base)] - len(base)]
    groups = table["group"][own]
    in_those_groups = np.isin(table["group"][rows], groups[groups != 0])
    mates = np.setdiff1d(rows[in_those_groups], own)
    own = np.concatenate([own, mates[-size:]])
    own = own[np.argsort(table["serial"][own])]
    sample = base.take(chosen[chosen < len(base)]) + sample_of(model, own, read)
    return with_bursts_grouped(sample, model.layout)
