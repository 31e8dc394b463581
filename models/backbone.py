"""A frozen CNN as a file, and what is known about it.

Every such file takes uint8 pixels (n, size, size, 3) and normalises them itself. It gives features
(n, F), then logits (n, C) if it has classes.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from models.augment import Augmentation
from models.limits import MAX_FEATURES
from models.preprocessing import Preprocessing

ONNX_FILE: Literal["backbone.onnx"] = "backbone.onnx"
TORCHSCRIPT_FILE: Literal["backbone.pt"] = "backbone.pt"


class Agreement(BaseModel, frozen=True, extra="forbid"):
    """How a faster precision compared with float32, on images that it was not calibrated on."""

    images: int
    source: str
    similarity: float
    same_label: float | None


class BackboneSpec(BaseModel, frozen=True, extra="forbid"):
    name: str
    file: Literal["backbone.onnx", "backbone.pt"] = ONNX_FILE
    preprocessing: Preprocessing
    augmentation: Augmentation = Augmentation()
    features: int = Field(ge=1, le=MAX_FEATURES)
    classes: tuple[str, ...] = ()
    precision: Literal["float32", "int8"] = "float32"
    agreement: Agreement | None = None
    # Set for a graph that takes only this many images at a time.
    fixed_batch: int | None = Field(None, ge=1)


@dataclass(frozen=True)
class Backbone:
    spec: BackboneSpec
    path: Path
