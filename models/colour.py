"""Any of Pillow's pixel formats to 8-bit sRGB."""

from PIL import Image


def to_grey_or_rgb(image: Image.Image) -> Image.Image:
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    return image if image.mode == "RGB" else image.convert("RGB")
