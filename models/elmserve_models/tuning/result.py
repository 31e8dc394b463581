"""The settings that a head chooses for itself from its data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from elmserve_models.arrays import Array
from elmserve_models.tuning.calibration import USUAL_LINK
from elmserve_models.tuning.policy import Policy

# By class id: before each serial, the weight of its examples is halved at least so many times.
Fades = Mapping[int, tuple[tuple[int, int], ...]]


class ClassRecord[Count](NamedTuple):
    """A class's held-out labels, and the held-out answers that named it."""

    tried: Count
    right: Count
    cnn_right: Count
    answered: Count
    answered_rightly: Count


class ChangePoint(BaseModel, frozen=True, extra="forbid"):
    """The first label that disagreed with the past."""

    serial: int
    version: int
    time: float
    until: int  # the serial at which it was noticed
    witnesses: int  # the labels up to then that the head did not foresee
    outdated: Mapping[int, int] = {}  # by class id, how often its past is halved


class Tuning(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    ridge: float = Field(default=1.0, gt=0)
    pseudo_weight: float = Field(default=1.0, gt=0)
    link: tuple[float, ...] = USUAL_LINK  # the weights of the terms under the softmax
    # The rectifier's estimate of its CNN's bias. Empty while the rectifier leaves the order alone.
    offset: tuple[float, ...] = ()
    knows_masks: bool = False  # whether the rectifier was taught rows with masked classes
    # How far the class names are followed; see head/names.py.
    name_sharpness: float = 1.0
    name_belief: float = 1.0
    name_say: float = 1.0
    familiar: float = 0.55  # novelty is one half at this familiarity
    familiar_spread: float = Field(default=0.15, gt=0)
    policy: Policy | None = None  # None before the first tuning, and in format 1: no prior
    changes: tuple[ChangePoint, ...] = ()
    fades: Fades = {}
    # From the held-out labels since the last change, which are worth `samples` independent ones.
    accuracy: float | None = None
    samples: int = 0
    redundancy: float = 1.0  # labels for each burst or group
    slump: float = 0.0  # how far the latest of them fell short
    cnn_accuracy: float | None = None  # for a rectifier, the same of its CNN
    cnn_slump: float = 0.0
    by_class: Mapping[int, tuple[float, ...]] = {}  # a ClassRecord by id
    confusions: Mapping[int, int] = {}  # by id, the class that it was most often taken for
    thresholds: tuple[float, ...] = ()  # the confidence for each of acceptance.PRECISIONS
    # How much had been learned at the time.
    serial: int = 0
    labeled_mass: float = 0.0
    pseudo_mass: float = 0.0

    def lasting(self) -> Tuning:
        """What holds for the same labels on any features, and so survives a retuning."""
        return Tuning(policy=self.policy, changes=self.changes, fades=self.fades)

    def softened(self, factor: float) -> Tuning:
        """With its link scaled, which gives less confidence if `factor` is under 1."""
        return self.model_copy(update={"link": tuple(factor * term for term in self.link)})

    @property
    def present(self) -> int:
        """The serial from which the labels agree with each other."""
        return self.changes[-1].serial if self.changes else 0


@dataclass(frozen=True, eq=False)
class Validation:
    """Held-out items to calibrate on."""

    features: Array
    scores: Array
    labels: Array
    importance: Array  # undoes the sample's balancing of classes; averages 1
    suspect: Array
    counts: Array  # of each class, the labels that have not been forgotten
