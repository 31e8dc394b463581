"""Both stages: trains the CNN, fits the heads, and keeps the frozen backbone if that is better."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from elmserve_models.bundle import Bundle
from elmserve_models.cnn.runtime import Outputs
from elmserve_models.cnn.spec import Backbone
from elmserve_models.fingerprints import CNN_TRAINED
from elmserve_models.head.head import Head
from elmserve_models.tuning.pseudo_labels import earned_factor
from elmserve_training.backbones.export import export_network
from elmserve_training.backbones.int8.choice import try_int8
from elmserve_training.backbones.pretrained import sampler
from elmserve_training.cnn.train import Trained
from elmserve_training.data.datasets import UNLABELED, ImageSet, note, positions_in, shuffled
from elmserve_training.distributed import from_first_rank
from elmserve_training.encoder import Encoder
from elmserve_training.heads.fit import StageTwo
from elmserve_training.pipeline import finish
from elmserve_training.recipe import Recipe

CHECKED_IMAGES = 64
TEMPERED_IMAGES = 256
# Relative; bfloat16 on a GPU stays below it.
MAX_FEATURE_ERROR = 0.03

Rival = Callable[[], tuple[Backbone, Encoder]]


def train_heads(
    data: ImageSet,
    trained: Trained,
    recipe: Recipe,
    *,
    name: str,
    folder: Path,
    device: str,
    format: Literal["onnx", "torchscript"] = "onnx",
    int8: bool = False,
    rival: Rival | None = None,
) -> Bundle:
    """Exports the network into `folder`. `rival` gives the frozen backbone that it must beat."""
    backbone = export_network(
        trained.module,
        folder,
        name=name,
        preprocessing=trained.preprocessing,
        augmentation=trained.augmentation,
        classes=trained.classes,
        format=format,
    )
    encoder = _encoder(data, trained, backbone, recipe, device)
    if int8:
        backbone = try_int8(backbone, sampler(data)(trained.preprocessing))
        if device == "cpu" and backbone.spec.precision == "int8" and not recipe.network.dropout:
            encoder = Encoder.of(backbone, data)
    trust_cnn = bool((trained.pseudo_labels[data.unlabeled] != UNLABELED).any())
    stage = StageTwo(
        data,
        encoder,
        recipe,
        device,
        trust_cnn=trust_cnn,
        pseudo_labels=np.where(data.labels == UNLABELED, trained.pseudo_labels, data.labels),
        last_stage=trained.last_stage,
    )
    held_out = np.asarray(trained.held_out, dtype=np.int64)
    seen = np.setdiff1d(data.labeled, held_out)
    pool = np.setdiff1d(data.unlabeled, trained.foreign)
    stage.learned[trained.foreign] = True  # They were read, and are not damaged.
    # A CNN errs too seldom on its own training images for them to teach a rectifier (though LRL's
    # own recipe does so), a calibration or an estimate.
    learned = np.union1d(seen, pool) if trust_cnn else seen
    stage.add(learned, rectify=recipe.rectifier.paper, calibrate=False)
    verdicts, wins = [trained.kept], True
    checked = trained.frozen_accuracy is not None
    if rival is not None and (not trained.sound if checked else recipe.stage_one.held_out > 0):
        frozen_backbone, encoder = rival()
        frozen = StageTwo(data, encoder, recipe, device)
        frozen.add(seen, rectify=True)
        wins, verdict = (False, trained.kept) if checked else _compare(stage, frozen, held_out)
        if wins:
            verdicts.append(verdict)
        else:
            stage, backbone, verdicts = frozen, frozen_backbone, [verdict]
    stage.add(held_out, rectify=True)
    record = {"history": trained.history, "kept": " ".join(verdicts), CNN_TRAINED: wins}
    bundle = finish(stage, backbone, **record)
    if wins and bundle.head and trained.frozen_accuracy is not None:
        sample = shuffled(pool, recipe.seed)[:TEMPERED_IMAGES]
        _, features = stage.encoder.features(data, sample, "Calibrating")
        bundle = replace(bundle, head=_tempered(bundle.head, features, trained.frozen_accuracy))
    return bundle


def _tempered(head: Head, features: np.ndarray, frozen_accuracy: float) -> Head:
    """No label is left to tune on. `features` are those of unlabeled images that it has learned."""

    def softened(factor: float) -> Head:
        return head.with_tuning(head.tuning.softened(factor)).solved()

    def confidence(factor: float) -> float:
        return softened(factor).predict(features, with_novelty=False).probabilities.max(1).mean()

    return softened(earned_factor(confidence, np.geomspace(0.1, 1, 12), frozen_accuracy))


def _encoder(
    data: ImageSet, trained: Trained, backbone: Backbone, recipe: Recipe, device: str
) -> Encoder:
    """The network on the training device, once it is seen to agree with the file to be served."""

    def with_dropout(pixels: np.ndarray, seed: int) -> Outputs:
        torch.manual_seed(seed)
        return trained.extract(pixels, dropout=True)

    sample = shuffled(np.arange(len(data)), recipe.seed)[:CHECKED_IMAGES]
    _, pixels = data.read(sample, trained.preprocessing)
    threads = torch.get_num_threads()
    served = Encoder.of(backbone, data)
    expected, features = served.run(pixels).features, trained.extract(pixels).features
    error = np.linalg.norm(features - expected) / (np.linalg.norm(expected) + 1e-12)
    if not _agreed(bool(error <= MAX_FEATURE_ERROR)):
        note(f"Fitting on the exported network, whose features differ by {error:.1%}.")
        return served
    torch.set_num_threads(threads)
    has_dropout = recipe.network.dropout > 0
    return Encoder(
        backbone.spec, trained.extract, device, False, with_dropout if has_dropout else None
    )


def _compare(trained: StageTwo, frozen: StageTwo, held_out: np.ndarray) -> tuple[bool, str]:
    """These labels also chose the trained network's epoch, so a lead within chance is no win."""
    if not len(held_out):
        return False, "Kept the frozen backbone: there are too few labels to test self-training on."
    ours, theirs = _correct(trained, held_out), _correct(frozen, held_out)
    lead, disputed = int(ours.sum() - theirs.sum()), int((ours != theirs).sum())
    wins = _agreed(lead > math.sqrt(disputed))
    verdict = (
        f"Kept the {'self-trained network' if wins else 'frozen backbone'}: of {len(held_out)} "
        f"held-out labels, the self-trained network got {ours.sum()} right and the frozen "
        f"backbone {theirs.sum()}{', a lead within chance' if lead > 0 and not wins else ''}."
    )
    return wins, verdict


def _correct(stage: StageTwo, indices: np.ndarray) -> np.ndarray:
    head = stage.head()
    kept, features = stage.encoder.features(stage.data, indices, "Comparing")
    predicted = head.predict(features, with_novelty=False).probabilities.argmax(axis=1)
    right = positions_in(stage.data.classes, head.classes)[predicted] == stage.data.labels[kept]
    return np.isin(indices, kept[right])


def _agreed(choice: bool) -> bool:
    """Rounding must not send the processes of one job different ways."""
    return from_first_rank(bytes([choice])) == b"\x01"
