"""The browser's pixels are those of preprocessor.py, or else an error, and its scores are those of answers.py."""

import base64
import io
import json
from importlib.resources import files

import numpy as np
import pillow_heif
import pytest
from helpers import scene
from PIL import Image, ImageCms, PngImagePlugin

from vitkit.architecture import ProblemType
from vitkit.deploying.site import processor_plan
from vitkit.heads.predictions import ranked
from vitkit.preprocessor import Preprocessor

PHOTO = scene(0).crop((0, 0, 91, 60))
READ = """([content, processor]) =>
    pixelsOf(new Blob([Uint8Array.from(atob(content), (byte) => byte.charCodeAt())]), processor)
        .then((pixels) => JSON.stringify([...pixels]), (error) => JSON.stringify(error.message))"""


@pytest.fixture
def read(page):
    def in_browser(content, processor):
        answer = json.loads(page.evaluate(READ, [base64.b64encode(content).decode(), processor_plan(processor)]))
        return answer if isinstance(answer, str) else np.reshape(answer, (3, *processor.output_size))

    for name in "image_reading.js", "preprocessor.js":
        page.add_script_tag(content=files("vitkit.deploying").joinpath(name).read_text("utf-8"))
    return in_browser


def saved(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def test_every_preprocessor(read):
    processors = [Preprocessor((24, 20), resample=each) for each in range(6)]
    processors += [
        Preprocessor((70, 100)),
        Preprocessor(16, image_mean=[0.5], image_std=[0.5]),
        Preprocessor(16, 21, do_resize=False),
        *(
            Preprocessor({"shortest_edge": side}, 16, round_crop=rounds)
            for side in (19, 21)
            for rounds in (False, True)
        ),
        *(Preprocessor({"max_height": 20, "max_width": 24}, (20, 24), round_crop=rounds) for rounds in (False, True)),
    ]
    for processor in processors:
        for image in PHOTO, PHOTO.rotate(90, expand=True):
            gaps = np.abs(read(saved(image), processor) - processor.pixels(image))
            assert gaps.max() <= 1 and gaps.mean() < 0.3, processor.settings()
    tall = PHOTO.resize((70, 4500), Image.Resampling.NEAREST)  # It is read in strips.
    for content in saved(tall), saved(tall.rotate(90, expand=True), exif=turned(6)):
        assert np.abs(read(content, Preprocessor(24)) - Preprocessor(24).pixels(tall)).max() <= 1


def test_files_as_people_save_them(read):
    see_through = PHOTO.copy()
    see_through.putalpha(Image.linear_gradient("L").resize(PHOTO.size))
    xmp = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="8"/></x:xmpmeta>'
    gamma, as_text = PngImagePlugin.PngInfo(), PngImagePlugin.PngInfo()
    gamma.add(b"gAMA", (100_000).to_bytes(4))
    as_text.add_text("Raw profile type exif", f"\nexif\n  32\n{turned(6).tobytes().hex()}\n", zip=True)
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"gXYZ", b"rXYZ").replace(b"____", b"gXYZ")
    kinds = "JPEG", "PNG", "WEBP", "AVIF"
    contents = {(kind, turn): saved(PHOTO, kind, exif=turned(turn)) for kind in kinds for turn in range(1, 9)}
    contents |= {(kind, "clear"): saved(see_through, kind) for kind in ("PNG", "WEBP", "GIF")}
    contents |= {(kind, "xmp"): saved(PHOTO, kind, xmp=xmp) for kind in ("JPEG", "WEBP")}
    contents |= {(kind, "profile"): saved(PHOTO, kind, icc_profile=swapped) for kind in ("JPEG", "PNG", "WEBP")}
    contents |= {
        "bitmap": saved(PHOTO, "BMP"),
        "for print": saved(PHOTO.convert("CMYK"), "JPEG"),
        "progressive": saved(PHOTO, "JPEG", progressive=True) + b"a trailer",
        "gamma": saved(PHOTO, pnginfo=gamma),
        "EXIF as text": saved(PHOTO, pnginfo=as_text),
        "16 bits": saved(Image.fromarray(np.asarray(PHOTO)[..., 0].astype(np.uint16) * 257)),
    }
    processor = Preprocessor(32)
    gaps = {name: np.abs(read(each, processor) - processor.pixels(each)).mean() for name, each in contents.items()}
    assert {name: gap for name, gap in gaps.items() if gap > 1} == {}


def test_scores_for_every_task(page):
    page.add_script_tag(content=files("vitkit.deploying").joinpath("worker.js").read_text("utf-8"))
    logits, labels = [0.5, -2.0, 900.0, 0.5], list("abcd")
    for task in None, *(each.value for each in ProblemType):
        given = [{"labels": labels, "problemType": task}, logits]
        found = page.evaluate("([given, logits]) => ((plan = given), ranked(logits))", given)
        assert found == [pytest.approx(each) for each in ranked(np.array([logits]), labels, task, 4)[0]]


def test_what_it_would_misread_is_an_error(read):
    pillow_heif.from_pillow(PHOTO).save(heic := io.BytesIO())
    deep = saved(Image.fromarray(np.asarray(PHOTO)[..., 0].astype(np.uint16) * 16))
    cases = [
        (b"", "empty"),
        (b"<html>", "not an image"),
        (saved(PHOTO, "TIFF"), "TIFF"),
        (heic.getvalue(), "HEIC"),
        (deep, "12-bit"),
        (saved(PHOTO.convert("CMYK"), "JPEG", icc_profile=b"any"), "CMYK"),
        *((saved(PHOTO, kind)[:-200], "truncated") for kind in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF")),
    ]
    for content, cause in cases:
        assert cause in read(content, Preprocessor(16, bit_depth=12)), content[:12]
