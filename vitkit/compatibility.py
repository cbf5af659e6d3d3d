"""All that differs between the versions of transformers, and of its requirements, that a saved model may meet."""

import sys
from typing import Any

import huggingface_hub
import transformers
from packaging.version import Version

OLDEST_TRANSFORMERS = "4.57"

if sys.version_info < (3, 10):  # noqa: UP036  (saved models meet Pythons that the package does not)
    raise ImportError("this model needs Python 3.10 or newer; install one")
if Version(transformers.__version__).release < Version(OLDEST_TRANSFORMERS).release:
    raise ImportError(
        f"this model needs transformers {OLDEST_TRANSFORMERS} or newer, not {transformers.__version__}; "
        f'run `pip install --upgrade "transformers>={OLDEST_TRANSFORMERS}"`'
    )

BaseConfig: Any = getattr(transformers, "PreTrainedConfig", None) or transformers.PretrainedConfig  # Renamed in 5.0.


def requested_adapter(options: dict[str, Any]) -> tuple[str | None, str | None]:
    """An adapter's name and revision. The Auto classes swap them for its base model's, and pass them on here."""
    passed_on = options.get("adapter_kwargs") or {}
    return passed_on.get("_adapter_model_path"), passed_on.get("revision", options.get("revision"))


def for_state_dict(options: dict[str, Any]) -> dict[str, Any]:
    """The caller's arguments, as transformers needs them to load tensors that are already in memory."""
    # Unless it is told not to, transformers 5 may download and run compiled kernels.
    return {"use_kernels": False, **options, "adapter_kwargs": {}}


def download(url: str, timeout: float | None) -> bytes:
    """With the Hub client's HTTP library, which is requests before 1.0 and httpx since."""
    follows_by_default = Version(huggingface_hub.__version__).major < 1
    options: dict[str, Any] = {} if follows_by_default else {"follow_redirects": True}
    response = huggingface_hub.get_session().get(url, timeout=timeout, **options)
    response.raise_for_status()
    return response.content
