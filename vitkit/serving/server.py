"""The Gradio app: a page, and the API endpoint /predict."""

import html
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..support.text import printable
from .answering import Answerer
from .uploads import upload_folder

MOST_MEGABYTES, MOST_FILES, _MOST_WAITING = 50, 64, 100
_KEEP_UPLOADS_SECONDS = 600


@contextmanager
def serving(source: str | Path, host: str, port: int, device: str | None = None, title: str = "") -> Iterator[str]:
    """Yield the page's URL. Gradio serves whatever is in its upload folder, so it gets a new and empty one."""
    with upload_folder() as uploads:
        os.environ.update(GRADIO_TEMP_DIR=str(uploads), GRADIO_ANALYTICS_ENABLED="False", GRADIO_ALLOWED_PATHS="")
        gr = _import_gradio()
        app = _build(gr, Answerer(source, device), title or Path(source).resolve().name)
        try:
            _launch(gr, app, host, port)
            yield app.local_url
        finally:
            app.close(verbose=False)


def wait_for_interrupt() -> None:
    with suppress(KeyboardInterrupt):
        while not threading.Event().wait(1):  # Windows cannot interrupt an endless wait.
            pass


def _import_gradio() -> Any:
    try:
        import gradio
    except ImportError:
        raise ImportError("serve needs the extra vitkit[serve]; run `pip install gradio`") from None
    return gradio


def _build(gr: Any, answerer: Answerer, title: str) -> Any:
    def limited(files: list[str] | None) -> list[str]:
        if len(files or ()) > MOST_FILES:
            raise gr.Error(f"Send at most {MOST_FILES} files at a time.", print_exception=False)
        return list(map(str, files or ()))

    def predict(files: list[str] | None) -> list[dict[str, Any]]:
        """For each uploaded file, its labels and status, or its error."""
        return answerer.records(limited(files))

    def show(files: list[str] | None) -> Iterator[tuple[str, None]]:
        cards = []
        for file in limited(files):
            cards.append(answerer.card(file))
            yield answerer.html(cards), None  # None empties the box for the next files.

    keeping = _KEEP_UPLOADS_SECONDS, _KEEP_UPLOADS_SECONDS
    with gr.Blocks(title="vitkit", analytics_enabled=False, delete_cache=keeping) as app:
        gr.HTML(f"<h1 style='overflow-wrap: anywhere'>{html.escape(printable(title))}</h1>")
        # As files, since gr.Image would decode them in its own way.
        label = f"Images, up to {MOST_MEGABYTES} MB each"
        box, api_files = gr.File(file_count="multiple", label=label), gr.File(file_count="multiple", visible=False)
        for component in box, api_files:
            _refuse_urls(gr, component)
        box.upload(show, box, [gr.HTML(), box], api_visibility="private", concurrency_id="model")
        gr.Button(visible=False).click(predict, api_files, gr.JSON(visible=False), concurrency_id="model")
    return app.queue(max_size=_MOST_WAITING)


def _refuse_urls(gr: Any, component: Any) -> None:
    """Gradio would fetch a URL that a client gives in place of an upload, whatever its size."""
    move = component.async_move_resource_to_block_cache

    async def only_uploads(path: str) -> str | None:
        if "://" in path:
            raise gr.Error("This server fetches no URL; upload the file.", print_exception=False)
        return await move(path)

    component.async_move_resource_to_block_cache = only_uploads


def _launch(gr: Any, app: Any, host: str, port: int) -> None:
    theme = gr.themes.Base(font=["system-ui", "sans-serif"], font_mono=["monospace"])  # none from the web
    try:
        app.launch(
            server_name=host,
            server_port=port,
            share=False,
            prevent_thread_lock=True,
            quiet=True,
            max_file_size=f"{MOST_MEGABYTES}mb",
            theme=theme,
            footer_links=["api"],
            enable_monitoring=False,
            ssr_mode=False,
            mcp_server=False,
        )
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}; choose another --port, or check --host") from error
