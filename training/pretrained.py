"""What `init` and `train` start from: a network's name or file, made into a backbone."""

from pathlib import Path

import numpy as np

from models.backbone import Backbone

DEFAULT_BACKBONE = "convnext_tiny.fb_in22k_ft_in1k"


def prepare_backbone(
    name_or_file: str | Path,
    folder: Path,
    *,
    size: int | None = None,
    fusion: int | None = None,
    calibration_images: np.ndarray | None = None,
) -> Backbone:
    from training.export import export_network
    from training.hub import load_pretrained

    name = str(name_or_file)
    network, preprocessing, classes = load_pretrained(name, size=size, fusion=fusion)
    return export_network(network, folder, name=name, preprocessing=preprocessing, classes=classes)
