import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import torch
import transformers
from helpers import WITHOUT_VITKIT, python
from PIL import Image, ImageCms, ImageOps, TiffImagePlugin

import vitkit.image_reading
from vitkit import VitkitImageProcessor, read_image

Y, X = np.mgrid[:40, :56]
RGB = np.stack([4 * X, 6 * Y, 2 * (X + Y)], axis=2).astype(np.uint8)
GREY, ALPHA = RGB[..., 2], (4 * X).astype(np.uint8)


def encode(image, kind, **options):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def png(width, height, depth, colour_type, rows=(), **chunks):
    """For the kinds that Pillow cannot write."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    parts = {"IHDR": header, **chunks, "IDAT": zlib.compress(b"".join(b"\0" + row for row in rows)), "IEND": b""}
    tagged = [name.encode() + data for name, data in parts.items()]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(t) - 4) + t + struct.pack(">I", zlib.crc32(t)) for t in tagged
    )


def assert_reads_as(source, expected, tolerance=0.0):
    image, expected = read_image(source), np.atleast_3d(expected)
    assert image.mode == "RGB" and image.size == expected.shape[1::-1]
    assert np.abs(np.asarray(image) - expected.astype(float)).mean() <= tolerance
    assert read_image(image).tobytes() == image.tobytes()  # Nothing is applied twice.


def on_white(pixels, alpha):
    share = alpha[..., None] / 255
    return np.atleast_3d(pixels) * share + 255 * (1 - share)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "AVIF", "HEIF", "PPM"])
def test_format_comes_from_content(tmp_path, kind):
    pillow_heif.register_heif_opener()
    (tmp_path / "photo.gif").write_bytes(encode(RGB, kind))
    assert_reads_as(tmp_path / "photo.gif", RGB, 3)


@pytest.mark.parametrize("orientation", range(9))
@pytest.mark.parametrize(("kind", "deep"), [("JPEG", False), ("PNG", True), ("TIFF", True), ("WEBP", False)])
def test_orientation(orientation, kind, deep):
    exif = Image.Exif()
    exif[274] = orientation
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(encode(GREY, "PNG", exif=exif))))
    assert_reads_as(encode(GREY.astype(np.uint16) * 257 if deep else GREY, kind, exif=exif), np.asarray(expected), 1.5)


def test_transparency_of_every_kind_goes_on_white():
    for kind in "PNG", "TIFF":
        assert_reads_as(encode(np.dstack([RGB, ALPHA]), kind), on_white(RGB, ALPHA), 0.5)
        assert_reads_as(encode(np.dstack([GREY, ALPHA]), kind), on_white(GREY, ALPHA), 0.5)
    keyed = np.where(GREY == 60, 255, GREY)
    assert_reads_as(encode(GREY, "PNG", transparency=60), keyed)
    assert_reads_as(encode(np.dstack([GREY] * 3), "PNG", transparency=(60, 60, 60)), keyed)
    for kind in "PNG", "GIF":
        assert_reads_as(encode(Image.fromarray(GREY).convert("P"), kind, transparency=60), keyed)
    deep = (GREY.astype(np.uint16) * 257).astype(">u2")
    assert_reads_as(png(56, 40, 16, 0, map(bytes, deep), tRNS=b"\x3c" * 2), keyed)
    assert_reads_as(png(56, 40, 16, 2, [row.repeat(3).tobytes() for row in deep], tRNS=b"\x3c" * 6), keyed)
    with_alpha = np.dstack([deep, ALPHA.astype(np.uint16) * 257]).astype(">u2")
    assert_reads_as(png(56, 40, 16, 4, map(bytes, with_alpha)), on_white(GREY, ALPHA), 0.5)
    assert_reads_as(png(4, 1, 2, 0, [bytes([0b00011011])], tRNS=b"\0\1"), np.array([[0, 255, 170, 255]]))


def test_depths_and_modes():
    for kind, dtype in ("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2"), ("PPM", "<u2"):
        assert_reads_as(encode((GREY.astype(int) * 257).astype(dtype), kind), GREY)
    assert_reads_as(encode(GREY.astype(np.uint16) * 16, "PNG"), np.rint(GREY / 257 * 16))  # scaled, never stretched
    assert_reads_as(encode((GREY / 255).astype(np.float32), "TIFF"), GREY)
    assert_reads_as(encode(GREY > 90, "TIFF", compression="group4"), (GREY > 90) * 255)
    assert_reads_as(encode(Image.fromarray(RGB).convert("CMYK"), "JPEG", quality=95), RGB, 2)
    assert_reads_as(encode(Image.fromarray(RGB).convert("LAB"), "TIFF"), RGB, 2)
    for kind in "GIF", "PNG", "TIFF":
        assert_reads_as(encode(GREY, kind, save_all=True, append_images=[Image.fromarray(255 - GREY)]), GREY)


def colour_tiff(values, order, deflate=False, planar=False):
    """16-bit RGB, which Pillow cannot write."""
    height, width, _ = values.shape
    strips = [part.astype(f"{order}u2").tobytes() for part in (values.transpose(2, 0, 1) if planar else [values])]
    strips = [zlib.compress(strip) if deflate else strip for strip in strips]
    tags = TiffImagePlugin.ImageFileDirectory_v2(prefix=b"II" if order == "<" else b"MM")
    sizes = [len(strip) for strip in strips]
    tags.update({256: width, 257: height, 258: (16, 16, 16), 259: 8 if deflate else 1, 262: 2, 277: 3, 278: height})
    tags.update({273: tuple(sum(sizes[:i]) for i in range(len(sizes))), 279: tuple(sizes), 284: 2 if planar else 1})
    tags.save(file := io.BytesIO())
    return file.getvalue() + b"".join(strips)


def colour_png(values, **chunks):
    colour_type = {2: 4, 3: 2, 4: 6}[values.shape[2]]
    return png(56, 40, 16, colour_type, [row.astype(">u2").tobytes() for row in values], **chunks)


def at_depth(pixels, depth):
    return np.rint(pixels / 255 * (2**depth - 1)).astype(np.uint16)


@pytest.mark.parametrize("depth", [8, 10, 12, 14])
def test_fewer_bits_in_16_bit_files_keep_every_level(depth):
    grey, colour, opaque = at_depth(GREY, depth), at_depth(RGB, depth), np.full(GREY.shape, 65535, np.uint16)
    greys = grey, encode(grey, "PNG"), encode(grey, "TIFF"), colour_png(np.dstack([grey, opaque]))
    colours = [colour, np.dstack([colour, opaque]), colour_png(colour), colour_png(np.dstack([colour, opaque]))]
    colours += [colour_tiff(colour, order, deflate) for order in "<>" for deflate in (False, True)]
    for sources, expected in (greys, np.dstack([GREY] * 3)), ([*colours, RGB, encode(RGB, "PNG")], RGB):
        for source in sources:
            assert np.array_equal(read_image(source, bit_depth=depth), expected)
            assert np.array_equal(read_image(source, bit_depth=None), expected)
    keyed = read_image(colour_png(colour, tRNS=bytes(6)), bit_depth=depth)
    assert np.array_equal(keyed, np.where(RGB.any(2, keepdims=True), RGB, 255))


def test_the_depth_holds_for_opened_files_large_images_and_saved_processors(tmp_path, monkeypatch):
    (tmp_path / "a.png").write_bytes(content := colour_png(at_depth(RGB, 12)))
    loaded, unloaded = Image.open(tmp_path / "a.png"), Image.open(io.BytesIO(content))
    loaded.load()  # as `datasets` does
    VitkitImageProcessor((40, 56), bit_depth=12).fitted(channels=3).save_pretrained(tmp_path)
    processor = VitkitImageProcessor.from_pretrained(tmp_path)
    monkeypatch.setattr(vitkit.image_reading, "_LARGE", 1000)
    monkeypatch.setattr(vitkit.image_reading, "_STRIP", 500)
    for source in loaded, unloaded, unloaded, content:
        assert np.array_equal(processor.pixels(source), RGB.transpose(2, 0, 1))
    (tmp_path / "a.tif").write_bytes(colour_tiff(at_depth(RGB, 12), ">", deflate=True))
    assert np.array_equal(processor.pixels(tmp_path / "a.tif"), RGB.transpose(2, 0, 1))
    assert np.array_equal(processor.pixels(encode(at_depth(GREY, 12), "PNG"))[0], GREY)
    assert np.array_equal(processor.fitted(channels=5).pixels(at_depth(np.dstack([GREY] * 5), 12))[4], GREY)
    assert processor.pixels(np.full((9, 9), 4096, np.uint16)).min() == 255


def test_colour_whose_low_bytes_are_out_of_reach_is_refused():
    planes = colour_tiff(at_depth(RGB, 16), "<", deflate=True, planar=True)
    assert_reads_as(planes, RGB)
    for source in planes, colour_tiff(at_depth(RGB, 12), "<", planar=True), b"P6 1 1 65535 " + bytes(6):
        with pytest.raises(ValueError, match="save it again as PNG"):
            read_image(source, bit_depth=12)
    with pytest.raises(ValueError, match="from 8 to 16"):
        VitkitImageProcessor(bit_depth=32)


def test_colour_profile_is_honoured(caplog):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    assert_reads_as(encode(RGB, "PNG", icc_profile=srgb), RGB)
    assert_reads_as(encode(np.dstack([RGB, ALPHA]), "PNG", icc_profile=swapped), on_white(RGB[..., ::-1], ALPHA), 0.7)
    assert_reads_as(encode(RGB, "PNG", icc_profile=b"junk"), RGB)
    assert "colour profile is damaged" in caplog.text


def test_arrays_and_tensors():
    first = RGB.transpose(2, 0, 1)
    for source in RGB, first, RGB / 255, RGB.astype(np.float32), RGB.astype(np.int64), RGB.astype(np.uint16) * 257:
        assert_reads_as(source, RGB)
    assert_reads_as(torch.tensor(first / 255, requires_grad=True), RGB)
    assert_reads_as(GREY[None], GREY)
    assert np.array_equal(read_image(RGB[:3, :3], input_data_format="channels_last"), RGB[:3, :3])


@pytest.mark.parametrize(
    ("source", "says"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not an image"),
        (encode(RGB, "JPEG")[:-200], "truncated"),
        (encode(RGB, "JPEG")[:100], "truncated"),
        (encode(RGB, "PNG")[:-60], "truncated"),
        (png(20_000, 20_000, 8, 2), "limit of 300,000,000 pixels"),
        (RGB[:3, :9], "ambiguous"),
        (RGB / 127.5 - 1, "ambiguous range"),
        (RGB / 100, "ambiguous range"),
        (np.full((9, 9), np.nan), "ambiguous range"),
        (np.zeros((9, 9, 9)), "not one image"),
        (42, "not an image"),
        ("no/such.png", "no/such.png: no such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults_are_named(source, says):
    with pytest.raises(ValueError, match=says):
        read_image(source)


def test_heic_without_the_extra_names_it(tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"\0\0\0\x18ftypheic" + bytes(99))
    code = "sys.modules['pillow_heif'] = None; import runpy; runpy.run_path(sys.argv[1])['read_image'](sys.argv[2])"
    done = python("-c", WITHOUT_VITKIT + code, vitkit.image_reading.__file__, tmp_path / "a.jpg", check=False)
    assert "vitkit[heic]" in done.stderr


def test_200_megapixels_are_decoded_small_to_the_same_picture():
    limit, processor = Image.MAX_IMAGE_PIXELS, VitkitImageProcessor(224)
    huge = encode(Image.fromarray(GREY).resize((16320, 12240), Image.Resampling.BILINEAR), "JPEG")
    assert read_image(huge, min_side=700).size == (2040, 1530)
    assert np.abs(processor.pixels(huge) - processor.pixels(GREY).astype(int)).mean() < 0.5
    assert limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize("shape", [(40, 56), (37, 21), (1, 1), (2, 900)])
def test_processor_matches_transformers(shape):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
    settings = {"size": {"shortest_edge": 18}, "crop_size": {"height": 16, "width": 16}, "resample": 3}
    settings |= {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
    theirs = transformers.BitImageProcessorPil(**settings)(image, return_tensors="pt").pixel_values
    ours = VitkitImageProcessor(**settings)(image, return_tensors="pt").pixel_values
    torch.testing.assert_close(ours, theirs, atol=0.025 if shape[1] == 900 else 1e-5, rtol=0)


def test_processor_takes_batches_and_any_channel_count():
    processor = VitkitImageProcessor(8)
    batch = processor(torch.tensor(np.stack([RGB, RGB]) / 255), return_tensors="pt").pixel_values
    assert torch.equal(batch[1], processor(Image.fromarray(RGB), return_tensors="pt").pixel_values[0])
    bands = processor.fitted(channels=5)
    assert np.array_equal(bands.pixels(np.dstack([RGB, RGB[..., :2]]))[:3], processor.pixels(RGB))
    with pytest.raises(ValueError, match="5 channels"):
        bands(Image.fromarray(RGB))
