import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile, ImageOps

from framekiln.core.data.pixels import fit, load_mask, load_pixels, mask_key, open_picture, pixel_key
from framekiln.core.errors import KilnError


def noise(width, height, channels=3):
    return np.random.default_rng(0).integers(0, 256, (height, width, channels), np.uint8)


@pytest.mark.parametrize("suffix", ["png", "tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_before_bucketing(studio, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = Image.fromarray(noise(128, 32))
    studio.picture(f"a.{suffix}", image=image, exif=exif)
    image.info["exif"] = exif.tobytes()
    [item] = studio.load().items
    assert item.size == item.bucket == ((32, 128) if orientation > 4 else (128, 32))
    assert np.array_equal(
        load_pixels(item)[0], ImageOps.exif_transpose(Image.open(studio.picture("b.png", image=image, exif=exif)))
    )


def palette_with_hole():
    image = Image.new("P", (64, 64), 0)
    image.putpalette([0, 0, 0])
    image.info["transparency"] = 0
    image.putpixel((63, 63), 1)
    return image


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("half.png", Image.new("RGBA", (64, 64), (0, 0, 0, 51)), (204, 204, 204)),
        ("grey_alpha.png", Image.new("LA", (64, 64), (0, 51)), (204, 204, 204)),
        ("palette.png", palette_with_hole(), (255, 255, 255)),
        ("deep.png", Image.fromarray(np.full((64, 64), 100 * 257, np.uint16)), (100, 100, 100)),
        ("float.tif", Image.new("F", (64, 64), 0.2), (51, 51, 51)),
        ("cmyk.tif", Image.new("CMYK", (64, 64), (255, 0, 0, 0)), (0, 255, 255)),
        ("bits.png", Image.new("1", (64, 64), 1), (255, 255, 255)),
    ],
)
def test_modes_become_rgb_on_white(studio, name, image, colour):
    studio.picture(name, image=image)
    assert tuple(load_pixels(studio.load().items[0])[0, 8, 8]) == colour


def test_colour_profiles_are_honoured_and_broken_ones_named(studio):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"TEMP").replace(b"bXYZ", b"rXYZ").replace(b"TEMP", b"bXYZ")
    red = Image.new("RGB", (64, 64), (200, 0, 0))
    studio.picture("a_swapped.png", image=red, icc_profile=swapped)
    studio.picture("b_broken.png", image=red, icc_profile=b"not a profile")
    dataset = studio.load()
    assert [tuple(load_pixels(item)[0, 0, 0]) for item in dataset.items] == [(0, 0, 200), (200, 0, 0)]
    assert studio.warned(dataset, "colour profile", "(1): b_broken.png")


def test_the_centre_is_cropped_without_blur_and_the_mask_alike(studio):
    rgba = noise(71, 64, 4)
    studio.picture("a.png", image=Image.fromarray(rgba))
    studio.picture("b.png", image=Image.fromarray(rgba[..., :3]))
    dataset = studio.load(alpha_mask=True)
    cutout, opaque = dataset.items
    assert np.array_equal(load_pixels(opaque)[0], rgba[:, 3:67, :3])
    assert np.array_equal(load_mask(cutout), rgba[:, 3:67, 3])
    assert load_mask(opaque) is mask_key(opaque) is None and studio.warned(dataset, "No alpha mask", "b.png")
    assert load_mask(studio.load().items[0]) is None


def test_keys_follow_content_and_settings_but_not_names_or_captions(studio):
    path = studio.picture("a.png", image=Image.fromarray(noise(64, 64, 4)))

    def keys(**options):
        [item] = studio.load(alpha_mask=True, **options).items
        return pixel_key(item), mask_key(item)

    first = keys()
    path = path.rename(studio.root / "b.png")
    studio.text("b.txt", "another caption")
    assert keys(flip=True, batch_size=4) == first
    smaller = keys(resolution=32)
    studio.picture("b.png", image=Image.fromarray(255 - noise(64, 64, 4)))
    assert len({*first, *smaller, *keys()}) == 6


def test_a_file_that_changed_or_went_is_an_error(studio):
    path = studio.picture("a.png")
    [item] = studio.load().items
    studio.picture("a.png", image=Image.new("RGB", (64, 64), "white"))
    with pytest.raises(KilnError, match=r"a\.png has changed"):
        load_pixels(item)
    path.unlink()
    with pytest.raises(KilnError, match=r"Cannot read .*a\.png"):
        load_pixels(item)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_cut_files_are_caught_even_if_the_host_lets_pillow_accept_them(studio, monkeypatch, suffix):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    whole = studio.picture(f"whole.{suffix}", image=Image.fromarray(noise(64, 64))).read_bytes()
    studio.text(f"cut.{suffix}", whole[: len(whole) // 2])
    assert studio.reasons(studio.load()) == {f"cut.{suffix}": "damaged or cut off"}


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(studio, side):
    data = bytearray(studio.picture("a.png").read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    studio.text("huge.png", bytes(data))
    assert studio.reasons(studio.load()) == {"huge.png": "too large"}


def test_open_picture_and_fit(studio):
    pixels = np.zeros((32, 96, 4), np.uint8)
    pixels[:, 16:80] = (10, 20, 30, 255)
    image = open_picture(studio.picture("a.png", image=Image.fromarray(pixels)))
    assert image.mode == "RGB" and image.getpixel((0, 0)) == (255, 255, 255)
    assert fit(image, (64, 64)).getcolors() == [(64 * 64, (10, 20, 30))]
    for bad in (studio.root / "a.txt", studio.root / "gone.png", studio.root):
        with pytest.raises(KilnError, match="Cannot use the picture"):
            open_picture(bad)
