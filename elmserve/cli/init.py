"""Make an untaught bundle from a pretrained network, your own network file, or no network."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from models.errors import UserError
from models.limits import MAX_FEATURES, MAX_HIDDEN

if TYPE_CHECKING:
    from models.backbone import Backbone
    from models.preprocessing import Preprocessing

PREPROCESSING = ("mean", "std", "crop_fraction", "squash", "interpolation")
NEED_A_NETWORK = ("size", "fusion", "calibrate", "classes", "float32", "no_flip", *PREPROCESSING)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to create")
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--backbone",
        metavar="NAME_OR_FILE",
        help="a timm name, torchvision/NAME, or an .onnx or TorchScript .pt file "
        "(default: a ConvNeXt-Tiny)",
    )
    source.add_argument(
        "--features", metavar="N", type=int, help="no network: callers send N-wide vectors"
    )
    add = parser.add_argument_group("the head").add_argument
    add("--hidden", metavar="N", type=int, help="random nodes")
    add("--method", choices=("cr", "sli", "plain"), help="how images are learned (default: cr)")
    add("--no-flip", action="store_true", help="mirroring changes a class, as with digits or text")
    add = parser.add_argument_group("the network").add_argument
    add("--fusion", metavar="K", type=int, help="add the K-th stage from last to the features")
    add("--classes", metavar="NAMES", help="the logits' names: a,b,c or a file with one a line")
    precision = parser.add_mutually_exclusive_group().add_argument
    precision("--calibrate", metavar="FOLDER", type=Path, help="try int8 on these images")
    precision("--float32", action="store_true", help="never use int8")
    add = parser.add_argument_group("preprocessing (default: the network's own)").add_argument
    add("--size", metavar="PX", type=int, help="the side of the network's input")
    add("--mean", metavar="R,G,B", type=numbers, help="subtracted from pixels in 0..1")
    add("--std", metavar="R,G,B", type=numbers, help="what they are then divided by")
    add("--crop-fraction", metavar="F", type=float, help="the share of the shorter side kept")
    add("--squash", action="store_true", default=None, help="squeeze to a square; do not crop")
    add("--interpolation", choices=("nearest", "bilinear", "bicubic", "lanczos"))


def numbers(text: str) -> tuple[float, ...]:
    return tuple(map(float, text.split(",")))


def run(args: argparse.Namespace) -> None:
    from models.bundle import Bundle, require_free
    from models.head import Head
    from models.rectifier import Rectifier
    from models.settings import HeadSettings

    _check(args)
    require_free(args.out)
    settings = HeadSettings(**_given(args, ("hidden", "method")))
    with TemporaryDirectory(prefix="elmserve-") as scratch:
        backbone = None if args.features else _prepare(args, Path(scratch))
        head = Head.create(backbone.spec.features if backbone else args.features, settings)
        bundle = Bundle(head, Rectifier.create(), backbone).save(args.out)
    network = f"{backbone.spec.name} in {backbone.spec.precision}" if backbone else "no network"
    print(f"Wrote bundle {bundle.id} to {args.out}: {network}, {head.features} features.")


def _check(args: argparse.Namespace) -> None:
    for name, limit in (("features", MAX_FEATURES), ("hidden", MAX_HIDDEN)):
        if getattr(args, name) is not None and not 1 <= getattr(args, name) <= limit:
            raise UserError(f"--{name} is out of range: give a number from 1 to {limit}.")
    if args.features and (unused := [name for name in NEED_A_NETWORK if getattr(args, name)]):
        option = unused[0].replace("_", "-")
        raise UserError(f"--{option} is for a network: leave it out, or use --backbone.")


def _given(args: argparse.Namespace, names: tuple[str, ...]) -> dict:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _prepare(args: argparse.Namespace, folder: Path) -> "Backbone":
    import numpy as np

    from models.augment import Augmentation
    from models.backbone import Backbone
    from training.data import find_images
    from training.pretrained import CALIBRATION_IMAGES, DEFAULT_BACKBONE, prepare_backbone
    from training.sets import UNLABELED, ImageSet

    paths = find_images(args.calibrate) if args.calibrate else []

    def sample(preprocessing: "Preprocessing") -> np.ndarray:
        images = ImageSet.from_paths(paths, [UNLABELED] * len(paths), ())
        chosen = np.random.default_rng(0).permutation(len(paths))[:CALIBRATION_IMAGES]
        return images.read(chosen, preprocessing)[1]

    backbone = prepare_backbone(
        args.backbone or DEFAULT_BACKBONE,
        folder,
        size=args.size,
        fusion=args.fusion,
        preprocessing=_given(args, PREPROCESSING),
        classes=_read_classes(args.classes) if args.classes else (),
        calibration=sample if paths else None,
        int8=not args.float32,
    )
    changes = {"augmentation": Augmentation(flip=not args.no_flip)}
    return Backbone(backbone.spec.model_copy(update=changes), backbone.path)


def _read_classes(names: str) -> list[str]:
    if "," in names:
        return names.split(",")
    try:
        return Path(names).read_text(encoding="utf-8-sig").strip().splitlines()
    except UnicodeDecodeError:
        raise UserError(f"{names} is not UTF-8 text: save it as that, one name a line.") from None
