import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from models import resizing
from models.images import fit_array
from models.preprocessing import Preprocessing

SIDES = st.integers(1, 8) | st.integers(1, 600)


@settings(max_examples=300, deadline=None)
@given(
    shape=st.tuples(SIDES, SIDES, st.sampled_from([1, 3, 4])),
    eighths_short=st.tuples(st.integers(0, 7), st.integers(0, 7)),
    preprocessing=st.builds(
        Preprocessing,
        size=st.sampled_from([96, 99, 128, 224]),
        crop_fraction=st.sampled_from([1, 0.875, 0.95]) | st.floats(0.05, 1),
        squash=st.booleans(),
        interpolation=st.sampled_from(["bilinear", "bicubic"]),
    ),
)
def test_matrix_products_give_pillows_picture(shape, eighths_short, preprocessing):
    height, width, channels = shape
    # Mid-tones, since Pillow also clips between its passes.
    noise = np.random.default_rng(0).integers(70, 180, shape, np.uint8)
    image = Image.frombytes({1: "L", 3: "RGB", 4: "CMYK"}[channels], (width, height), noise)
    extent = np.subtract(image.size, np.divide(eighths_short, 8)).tolist()
    pixels = resizing.fit(image, extent, preprocessing)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resizing, "RADII", {})
        expected = resizing.fit(image, extent, preprocessing)
    assert pixels.shape == expected.shape == (preprocessing.size, preprocessing.size, channels)
    assert abs(pixels.astype(int) - expected).max() <= 1


def test_overshoot_at_an_edge_is_clipped():
    step = np.repeat(np.uint8([0, 255]), 50) * np.ones((100, 1), np.uint8)
    row = fit_array(step, Preprocessing())[0, :, 0].astype(int)
    assert (row[0], row[-1]) == (0, 255)
    assert (np.diff(row) >= 0).all()


def test_grey_and_opaque_alpha_give_the_colour_files_pixels():
    grey = np.random.default_rng(0).integers(256, size=(240, 320), dtype=np.uint8)
    forms = grey, np.dstack([grey] * 3), np.dstack([grey] * 3 + [np.full_like(grey, 255)])
    from_grey, *others = (fit_array(form, Preprocessing(crop_fraction=0.95)) for form in forms)
    for other in others:
        np.testing.assert_array_equal(other, from_grey)
