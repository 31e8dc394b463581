"""Chooses a head's ridge, pseudo-label weight, calibration and thresholds, from held-out scores."""

from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from models.arrays import Array
from models.classes import LABELED
from models.holdout import HeldOut, Holdout
from models.ridge import Ridge
from models.scores import familiarity
from models.tuning import Tuning

if TYPE_CHECKING:
    from models.head import Head

# Ridges, as multiples of the variance of a row. The floor guards against near-duplicates, which
# make any cross-validation think that no ridge is needed.
RIDGE_FLOOR, RIDGE_USUAL, RIDGE_STEPS = 1 / 16, 1 / 2, 13
FEWEST_TO_CHOOSE = 20
MAX_PSEUDO_WEIGHT = 0.15
FLOAT32_CONDITION = 3e5


@dataclass(frozen=True, eq=False)
class Validation:
    """Held-out items to calibrate on."""

    features: Array
    scores: Array
    labels: Array
    importance: Array  # undoes the sample's balancing of classes; averages 1
    suspect: Array


def tune(head: "Head") -> Tuning:
    ridge = head.solver
    if ridge.labeled.gram:
        ridge = replace(ridge, labeled=ridge.labeled.folded(), pseudo=ridge.pseudo.folded())
    ridge = ridge.with_weights(ridge.penalty, pseudo_weight(head))
    trace = ridge.trace()
    variance = _row_variance(head, ridge)
    # The bound on the condition number keeps the factorisation sound whatever was taught.
    lowest = max(head.settings.ridge or RIDGE_FLOOR * variance, 1e-12 * trace, 1e-12)
    usual = max(head.settings.ridge or RIDGE_USUAL * variance, lowest)
    tuning = Tuning(
        ridge=usual,
        pseudo_weight=ridge.pseudo_weight,
        link=head.usual_link,
        serial=head.serial,
        labeled_mass=ridge.labeled.mass.sum(),
        pseudo_mass=ridge.pseudo.mass.sum(),
    )
    if not len(head.sample) or len(head.classes) < 2:
        return tuning
    dtype = np.float32 if trace < FLOAT32_CONDITION * lowest else np.float64
    holdout = Holdout(head.sample, head.layer.like(np.empty(0, dtype)), head.class_table)
    suspect = head.sample.records["suspect"][holdout.latest]
    usable = holdout.leave_their_class(ridge) & (head.validates_on_corrections | ~suspect)
    if not usable.any():
        return tuning
    labels = holdout.labels[usable]
    importance = head.class_table.tally[LABELED][labels] / np.bincount(labels)[labels]
    importance /= importance.mean()

    @cache
    def held_out(penalty: float) -> HeldOut:
        trial = ridge.with_weights(penalty, ridge.pseudo_weight)
        return holdout.under(trial, trial.fresh_inverse(dtype))

    def squared_error(step: int) -> float:
        outputs = held_out(lowest * 2**step).outputs[usable]
        own = outputs[np.arange(len(labels)), labels]
        return importance @ (np.vecdot(outputs, outputs) - 2 * own)

    penalty = usual
    if head.settings.ridge is None and len(labels) >= FEWEST_TO_CHOOSE:
        start = head.tuning.ridge if head.tuning.samples else usual
        step = int(np.clip(np.rint(np.log2(start / lowest)) + 1, 1, RIDGE_STEPS))
        for direction in (-1, 1):
            while 1 <= step + direction <= RIDGE_STEPS:
                if squared_error(step + direction) >= squared_error(step):
                    break
                step += direction
        # Shrinking blurs the borders between classes, so the arg max does best at half the ridge
        # that is best for the squared error.
        penalty = lowest * 2 ** (step - 1)

    result = held_out(penalty)
    all_scores = result.outputs * head.scales(result.energy, ridge).astype(dtype)
    class_sums = holdout.class_sums(ridge, all_scores.argmax(axis=1))
    familiar = familiarity(holdout.h[holdout.queries], class_sums, all_scores)[usable]
    features = np.concatenate([head.sample.vectors[i][:1] for i in holdout.latest[usable]])
    validation = Validation(features, all_scores[usable], labels, importance, suspect[usable])
    tuning = head.calibrated(tuning, validation)
    probabilities = head.probabilities(tuning, features, validation.scores)
    fair = importance * ~validation.suspect
    right = probabilities.argmax(axis=1) == labels
    return Tuning.model_validate(
        tuning.model_dump()
        | {
            "ridge": penalty,
            "familiar": np.quantile(familiar, 0.05),
            "familiar_spread": max(familiar.std(), 0.02),
            "confident": min(np.quantile(probabilities.max(axis=1), 0.25), 0.9),
            "accuracy": fair @ right / fair.sum() if fair.any() else None,
            "samples": np.count_nonzero(fair),
        }
    )


def pseudo_weight(head: "Head") -> float:
    """All pseudo labels together count as a few labels a class, and fewer as true ones arrive."""
    if head.settings.paper:
        return 1.0
    classes = max(len(head.classes), 1)
    labels_a_class = head.class_table.tally[LABELED].sum() / classes
    budget = classes * 250 / (10 + labels_a_class)
    return min(MAX_PSEUDO_WEIGHT, budget / max(head.solver.pseudo.mass.sum(), budget))


def _row_variance(head: "Head", ridge: Ridge) -> float:
    """The weighted squared distance of a typical row from the mean row."""
    sums, weight = ridge.labeled, 1.0
    if not head.class_table.tally[LABELED].any():
        sums, weight = ridge.pseudo, ridge.pseudo_weight
    mass = max(sums.mass.sum(), 1e-12)
    square, mean = sums.trace() / mass, sums.cross.sum(axis=1) / mass
    return weight * head.usual_weight * max(square - mean @ mean, 1e-3 * square, 1e-9)
