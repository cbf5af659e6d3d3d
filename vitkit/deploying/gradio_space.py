"""Know the Space of an earlier release, which ran Gradio, so that the static one can take its place."""

import re

from ..hub.remote import Remote
from ..support.ownership import CARD, RECEIPT, WEIGHTS

_APP = "app.py"
_SIGN = "# Written by `vitkit push --space`."
_APP_LINES = """
import os
from pathlib import Path
from vitkit.serving.server import serving, wait_for_interrupt
# A Space sets these variables.
host = os.environ.get("GRADIO_SERVER_NAME", "127.0.0.1")
port = int(os.environ.get("GRADIO_SERVER_PORT", "7860"))
with serving(Path(__file__).with_name("model"), host, port, title={repo!r}) as url:
    print(f"Serving at {{url}}", flush=True)
    wait_for_interrupt()
"""
_CARD = re.compile(
    r"---\n(?:(?:title|sdk|sdk_version|python_version|app_file|models):.*\n|- .*\n)+---\n\n"
    r"Try the image classifier `.*`\. Its card, with its licence, is in model/README\.md\.\n"
)


def is_ours(space: Remote) -> bool:
    return _APP in space.files and space.read(_APP).startswith(_SIGN.encode())


def parts(space: Remote) -> set[str]:
    """What must not stay behind, even if someone has changed it: the app, which would stop, and the old weights."""
    if not is_ours(space):
        return set()
    return {_APP, *(name for name in space.files if WEIGHTS.fullmatch(name.removeprefix("model/")))}


def written_without_receipt(space: Remote) -> set[str]:
    """Its files that are as a release left them which kept a receipt only for the model."""
    ours = {name for name in space.files if name.startswith("vitkit/") or name == "requirements.txt"}
    lines = {_SIGN, *_APP_LINES.format(repo=space.repo).splitlines()}
    if lines.issuperset(space.read(_APP).decode(errors="replace").splitlines()):
        ours.add(_APP)
    if CARD in space.files and _CARD.fullmatch(space.read(CARD).decode(errors="replace")):
        ours.add(CARD)
    if f"model/{RECEIPT}" in space.files:
        return ours | space.written({}, "model/")
    return ours | {name for name in space.files if name.startswith("model/")}
