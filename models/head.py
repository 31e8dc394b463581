"""The ELM head: an immutable classifier over feature vectors. Every change gives a new one."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import ClassVar, NamedTuple, Self

import numpy as np

from models.arrays import Array
from models.calibration import LINK_SPREAD, USUAL_LINK, combine, fit_weights, link_terms
from models.classes import LABELED, MENTIONS, RETIRED, Classes, move_columns, spread_columns
from models.errors import ConflictError, UserError
from models.examples import Examples, checked_vectors
from models.hidden import HiddenLayer
from models.holdout import Holdout
from models.labels import clean_name, name_key
from models.lesson import CHUNK_ROWS, UNJUDGED, Lesson
from models.limits import MAX_FEATURES
from models.memory import Memory
from models.packing import Tensors, pack, prefixed, under, unpacking
from models.ridge import Ridge
from models.scores import class_scales, familiarity
from models.settings import HeadSettings
from models.tuner import Validation, tune
from models.tuning import Tuning

RECALLED_SHARE = 0.9


class Prediction(NamedTuple):
    probabilities: Array  # (n, C)
    # (n,), 0 to 1. Above one half, a row is less familiar than 95% of those that were taught.
    novelty: Array | None


@dataclass(frozen=True, eq=False)
class Head:
    layer: HiddenLayer
    solver: Ridge
    class_table: Classes = field(default_factory=Classes)
    tuning: Tuning = field(default_factory=Tuning)
    sample: Memory = field(default_factory=Memory)
    corrections: Memory = field(default_factory=Memory)
    serial: int = 0  # rows ever learned, undone ones included
    seed: int = 0

    validates_on_every_row: ClassVar[bool] = False

    @classmethod
    def create(cls, features: int, settings: HeadSettings | None = None, seed: int = 0) -> Self:
        if not 1 <= features <= MAX_FEATURES:
            raise UserError(f"A head takes 1 to {MAX_FEATURES:,} features, not {features:,}.")
        layer = HiddenLayer.draw(features, settings or HeadSettings(), seed)
        return cls(layer, Ridge.empty(layer.width), seed=seed)

    # What it knows

    @property
    def settings(self) -> HeadSettings:
        return self.layer.settings

    @property
    def features(self) -> int:
        return self.layer.features

    @property
    def width(self) -> int:
        return self.layer.width

    @property
    def classes(self) -> tuple[str, ...]:
        return self.class_table.names

    @property
    def counts(self) -> dict[str, int]:
        return dict(zip(self.classes, map(round, self.class_table.tally[LABELED]), strict=True))

    @property
    def ridge(self) -> float:
        return self.tuning.ridge

    @property
    def accuracy(self) -> float | None:
        """Leave-one-out at the last tuning, and each fair label since, judged before learning."""
        records, tuning = self.sample.records, self.tuning
        since = records["was_right"][(records["serial"] >= tuning.serial) & ~records["suspect"]]
        judged = tuning.samples + np.count_nonzero(since != UNJUDGED)
        right = (tuning.accuracy or 0) * tuning.samples + np.count_nonzero(since == 1)
        return float(right / judged) if judged and len(self.classes) > 1 else None

    @property
    def usual_weight(self) -> float:
        labels = self.class_table.tally[LABELED].sum()
        return self.solver.labeled.mass.sum() / labels if labels else 1.0

    # Predicting

    def predict(self, features: Array) -> Prediction:
        return self._predict(checked_vectors(features, self.features))

    def _predict(self, inputs: Array) -> Prediction:
        if not self.classes:
            raise ConflictError("The head knows no class yet: teach it with POST /partial-fit.")
        if len(inputs) > CHUNK_ROWS:
            parts = map(self._predict, np.split(inputs, range(CHUNK_ROWS, len(inputs), CHUNK_ROWS)))
            return Prediction(*map(np.concatenate, zip(*parts, strict=True)))
        weights, class_sums = self._scoring
        h = self.layer(inputs)
        scores = h @ weights
        probabilities = self.probabilities(self.tuning, inputs, scores)
        shortfall = self.tuning.familiar - familiarity(h, class_sums[scores.argmax(axis=1)], scores)
        novelty = 0.5 + 0.5 * np.tanh(shortfall / self.tuning.familiar_spread)
        if len(self.corrections):
            rows, ids = self.corrections.recall(inputs)
            for row, column in zip(rows, self.class_table.columns(ids.tolist()), strict=True):
                if column not in (RETIRED, probabilities[row].argmax()):
                    probabilities[row] *= 1 - RECALLED_SHARE
                    probabilities[row, column] += RECALLED_SHARE
        return Prediction(probabilities, novelty)

    @cached_property
    def _scoring(self) -> tuple[Array, Array]:
        beta, cross = self.solver.solution.beta, self.solver.cross
        scales = self.scales(np.einsum("dc,dc->c", cross, beta), self.solver)
        return np.multiply(beta, scales, dtype=np.float32), cross.astype(np.float32).T

    def scales(self, energy: Array, solver: Ridge) -> Array:
        if self.settings.paper:
            return np.ones(1)
        return class_scales(energy / self.usual_weight, solver.mass / self.usual_weight)

    @property
    def usual_link(self) -> tuple[float, ...]:
        return USUAL_LINK

    def probabilities(self, tuning: Tuning, inputs: Array, scores: Array) -> Array:
        return combine(link_terms(scores), tuning.link)

    def calibrated(self, tuning: Tuning, held: Validation) -> Tuning:
        terms = link_terms(held.scores)
        link = fit_weights(terms, held.labels, held.importance, USUAL_LINK, LINK_SPREAD)
        return tuning.model_copy(update={"link": link})

    def held_out_probabilities(self, examples: Examples) -> Array:
        """For labeled examples that it has learned: what it would say without each."""
        memory = Memory.of(self.resolve(examples))
        holdout = Holdout(memory, self.layer.like(self.solver.cross), self.class_table)
        held = holdout.under(
            self.solver, self.solver.solution.inverse or self.solver.fresh_inverse()
        )
        scores = (held.outputs * self.scales(held.energy, self.solver))[holdout.item_of_record]
        return self.probabilities(self.tuning, examples.features, scores)

    def solved(self) -> Self:
        """Does the pending algebra now, so that no reader has to."""
        if self.classes:
            self._predict(np.ones((1, self.layer.features), np.float32))
        return self

    # Planning

    def teach(self, examples: Examples, classes: Sequence[str] | None = None) -> Self:
        lesson = self.plan(examples, self.tuning_after(examples, classes), classes)
        return self.learn(lesson).solved()

    def resolve(self, examples: Examples, classes: Sequence[str] | None = None) -> Lesson:
        """The examples in this head's terms. Only a rectifier has a use for `classes`."""
        checked_vectors(examples.features, self.features)
        return Lesson.of(examples, self.class_table)

    def plan(
        self, examples: Examples, tuning: Tuning | None = None, classes: Sequence[str] | None = None
    ) -> Lesson:
        lesson = replace(self.resolve(examples, classes), serial=self.serial)
        if tuning:
            lesson = replace(lesson, tuning=tuning, replaced_tuning=self.tuning)
        labeled = lesson.targets.sum(axis=1) > 0
        if (labeled & ~lesson.pseudo).any():
            lesson = replace(lesson, was_right=self._judge(lesson))
        if not labeled.all():
            lesson = self.learn(lesson.without_unlabeled())._pseudo_label(lesson, ~labeled)
        return lesson.without_unlabeled()

    def _judge(self, lesson: Lesson) -> Array:
        if len(self.classes) < 2:
            return lesson.was_right
        columns = self.class_table.columns(lesson.label_ids.tolist())
        right = self._predict(lesson.features).probabilities.argmax(axis=1) == columns
        return np.where(columns == RETIRED, UNJUDGED, right).astype(np.int8)

    def _pseudo_label(self, lesson: Lesson, unlabeled: Array) -> Lesson:
        if len(self.classes) < 2:
            return lesson
        probabilities, novelty = self._predict(lesson.features[unlabeled])
        sure = self.trusts(Prediction(probabilities, novelty))
        table = self.class_table
        targets = spread_columns(lesson.targets, table.columns(lesson.class_ids), len(table.ids))
        targets[np.flatnonzero(unlabeled)[sure], probabilities.argmax(axis=1)[sure]] = 1
        used = np.flatnonzero(targets.any(axis=0))
        return replace(
            lesson,
            targets=np.ascontiguousarray(targets[:, used]),
            pseudo=lesson.pseudo | unlabeled,
            classes=tuple(table.names[column] for column in used),
            class_ids=tuple(table.ids[column] for column in used),
        )

    def trusts(self, prediction: Prediction) -> Array:
        """Which predictions are good enough for pseudo labels."""
        confident = prediction.probabilities.max(axis=1) >= self.tuning.confident
        familiar = prediction.novelty is None or prediction.novelty <= 0.5
        return self.settings.paper | (confident & familiar)

    def tuning_after(
        self, examples: Examples, classes: Sequence[str] | None = None
    ) -> Tuning | None:
        """Slow when one is due, so call it outside any lock and hand the result to `plan`."""
        pseudo = examples.pseudo | np.array([not shares for shares in examples.shares])
        if not self._tuning_due(examples.weight_array, pseudo):
            return None
        lesson = self.plan(examples, None, classes)
        return None if lesson.empty else tune(self.learn(lesson))

    def tuning_without(self, lesson: Lesson) -> Tuning | None:
        if lesson.tuning == self.tuning and self.serial == lesson.serial + len(lesson.features):
            return lesson.replaced_tuning
        # A tuning that saw these rows may have been spoiled by them.
        seen = lesson.serial < self.tuning.serial
        if seen or self._tuning_due(-lesson.weights, lesson.pseudo):
            return tune(self.unlearn(lesson))
        return None

    def _tuning_due(self, weights: Array, is_pseudo: Array) -> bool:
        more_labeled, more_pseudo = weights[~is_pseudo].sum(), weights[is_pseudo].sum()
        tuning, solver = self.tuning, self.solver
        labeled = solver.labeled.mass.sum() + more_labeled
        pseudo = solver.pseudo.mass.sum() + more_pseudo
        growth = 1.2 if min(self.serial, self.width // 4) < 256 else 1.5
        return bool(
            not tuning.labeled_mass / growth
            <= labeled + 1e-9
            <= tuning.labeled_mass * growth + 1e-6
            or pseudo > tuning.pseudo_mass * 1.5 + 1e-6
            or (more_labeled > 0 and self.serial - tuning.serial > max(3 * self.width, 1024))
        )

    # Changing

    def learn(self, lesson: Lesson) -> Self:
        if lesson.empty:
            return self
        head = self.with_new_classes(lesson).with_tuning(lesson.tuning)
        solver = head.solver
        for rows, pseudo in lesson.rows(head.layer.precise, head.class_table):
            solver = solver.plus(rows, pseudo)
        new = Memory.of(lesson)
        return replace(
            head,
            solver=solver,
            class_table=head.class_table.counted(lesson.tally(head.class_table)),
            sample=self.sample.sampling(new, *self._chances_of_being_right()),
            corrections=self.corrections
            if self.settings.paper
            else self.corrections.recalling(new),
            serial=lesson.serial + len(lesson.features),
        )

    def _chances_of_being_right(self) -> tuple[float, float]:
        """Usually, and within a run of corrections."""
        usual = min(max(self.accuracy or 0, 0.02), 0.9)
        return usual, min(0.1, usual / 4)

    def with_new_classes(self, lesson: Lesson) -> Self:
        if not lesson.new_classes:
            return self
        extra = (0, len(lesson.new_classes))
        solver = self.solver.with_columns(lambda a: np.pad(a, [(0, 0)] * (a.ndim - 1) + [extra]))
        return replace(
            self, solver=solver, class_table=self.class_table.extended(lesson.new_classes)
        )

    def with_tuning(self, tuning: Tuning | None) -> Self:
        if tuning is None:
            return self
        solver = self.solver.with_weights(tuning.ridge, tuning.pseudo_weight)
        return replace(self, solver=solver, tuning=tuning)

    def unlearn(self, lesson: Lesson, tuning: Tuning | None = None) -> Self:
        if lesson.empty:
            return self
        solver = self.solver
        for rows, pseudo in lesson.rows(self.layer.precise, self.class_table):
            solver = solver.minus(rows, pseudo)
        head = replace(
            self,
            solver=solver,
            class_table=self.class_table.counted(-lesson.tally(self.class_table)),
            sample=self.sample.without(lesson),
            corrections=self.corrections.without(lesson),
        )
        return head.with_tuning(tuning).without_empty_classes()

    def without_empty_classes(self) -> Self:
        used = self.class_table.tally[MENTIONS] > 0
        return self._moved(np.where(used, np.arange(len(used)), RETIRED))

    def rename(self, old: str, new: str) -> Self:
        """Merges the class into `new` if that is another class."""
        table, new = self.class_table, clean_name(new)
        column = table.column(old)
        destinations = np.arange(len(table.ids))
        destinations[column] = table.column_by_key.get(name_key(new), column)
        if destinations[column] == column:
            return replace(self, class_table=table.renamed(column, new))
        return self._moved(destinations)

    def retire(self, name: str) -> Self:
        """The class's rows stay in K, as examples of none of the other classes."""
        destinations = np.arange(len(self.classes))
        destinations[self.class_table.column(name)] = RETIRED
        return self._moved(destinations)

    def _moved(self, destinations: Array) -> Self:
        solver = self.solver.with_columns(partial(move_columns, destinations=destinations))
        return replace(self, solver=solver, class_table=self.class_table.moved(destinations))

    # Storing

    def to_bytes(self) -> bytes:
        header = {
            "settings": self.settings.model_dump(),
            "classes": self.class_table.to_json(),
            "tuning": self.tuning.model_dump(),
            "serial": self.serial,
            "seed": self.seed,
        }
        tensors: Tensors = {}
        for name in ("layer", "solver", "sample", "corrections"):
            tensors |= prefixed(name, getattr(self, name).to_tensors())
        return pack(header, tensors)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        with unpacking(data, f"A stored {cls.__name__.lower()}") as (header, tensors):
            tuning = Tuning.model_validate(header["tuning"])
            return cls(
                HiddenLayer(HeadSettings(**header["settings"]), **under("layer", tensors)),
                Ridge.from_tensors(under("solver", tensors), tuning.ridge, tuning.pseudo_weight),
                Classes.from_json(header["classes"]),
                tuning,
                Memory.from_tensors(under("sample", tensors)),
                Memory.from_tensors(under("corrections", tensors)),
                header["serial"],
                header["seed"],
            )
