"""Fill in a page's template. Each extends `pages/base.html.jinja`, and is one file that loads nothing."""

import base64
import io
from importlib.resources import files
from typing import Any

import jinja2
from PIL import Image

from ..image_reading import read_image
from ..support.answers import figure
from ..support.text import printable

_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("vitkit", "."), autoescape=True)
_TEMPLATES.filters.update(percent="{:.1%}".format, figure=figure, text=printable)
_TEMPLATES.globals.update(source_of=lambda name: files("vitkit").joinpath(name).read_text("utf-8"))


def render(template: str, content: Any, **values: Any) -> str:
    """`template` is a path within the package. The page's scripts get `content`, under that name."""
    return _TEMPLATES.get_template(template).render(content=content, **values)


def thumbnail(source: Any, side: int = 200) -> str:
    """As a URL that holds the picture."""
    return data_url(as_jpeg(shrunk(source, side, 2 * side)), "jpeg")


def data_url(picture: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(picture).decode()}"


def shrunk(source: Any, side: int, decoded_side: int) -> Image.Image:
    image = read_image(source, min_side=decoded_side, bit_depth=None)
    image.thumbnail((side, side))
    return image


def as_jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return buffer.getvalue()
