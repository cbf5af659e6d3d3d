"""Leave vitkit. An export gets its name only after the target library has reproduced our logits from it."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..hub.exported_card import exported_card, write_exported_card
from ..hub.scores import StoredScores, copy_scores
from ..modeling import ViTForImageClassification
from ..support.outputs import count_with_folder, output_file, output_folder
from . import onnx_format, timm_format, transformers_format
from .destination import model_paths, require_apart
from .onnx_session import open_session
from .opening import open_model

_WRITERS = {"timm": timm_format, "transformers": transformers_format}
logger = logging.getLogger("vitkit")
_TOLERANCE = 1e-4  # of the largest logit, or of 1 if that is more
_CLEAR_LOSS = 1.0  # points of accuracy


def export_model(
    source: str | Path, target: str, output: Path, overwrite: bool = False, plain_head: bool = False
) -> float:
    """Return the largest difference between the exported model's logits and ours.

    `plain_head` accepts whatever accuracy is lost where the target has no summary head.
    """
    if target == "onnx":
        return _export_graph(source, output, overwrite)
    return _export_folder(source, target, output, overwrite, plain_head)


@contextmanager
def export_draft(
    source: str | Path, target: str, output: Path, overwrite: bool, names: Iterable[str]
) -> Iterator[Path]:
    """Claim the output folder, and yield the draft that takes its place. `names` are the files to be written."""
    require_apart(output, model_paths(source))
    with (
        naming_what_is_lacking(target, source),
        output_folder(output, overwrite, names) as folder,
        folder.replacing() as draft,
    ):
        yield draft


@contextmanager
def naming_what_is_lacking(target: str, source: str | Path) -> Iterator[None]:
    try:
        yield
    except NotImplementedError as feature:
        other = "keep it as a vitkit model" if target not in _WRITERS else "use --format onnx or standalone"
        raise ValueError(f"{target} cannot express {feature}, which {source} has; {other}") from None


def _export_graph(source: str | Path, output: Path, overwrite: bool) -> float:
    require_apart(output, model_paths(source))
    with naming_what_is_lacking("onnx", source), output_file(output, overwrite) as draft:
        card = exported_card(source, "onnx", output.name)
        difference = write_graph(open_model(source, as_transformers=True), draft, card)
    if output.resolve().parent == Path(source).resolve():
        count_with_folder(output)
    return difference


def write_graph(
    model: ViTForImageClassification, file: Path, card: str | None = None, with_pooled: bool = False
) -> float:
    sample = _Sample.of(model)
    file.write_bytes(onnx_format.to_onnx(model, card, with_pooled))
    session = open_session(file)
    batches = [session.run(None, {"pixel_values": batch.numpy()})[0] for batch in sample.pixels.split([1, 4])]
    return sample.difference(torch.cat([torch.from_numpy(batch) for batch in batches]), "onnx")


@torch.no_grad()
def _export_folder(source: str | Path, target: str, output: Path, overwrite: bool, plain_head: bool) -> float:
    with export_draft(source, target, output, overwrite, ["config.json", "model.safetensors"]) as draft:
        model = open_model(source, as_transformers=True)
        _require_expressible(model)
        loses_head = model.config.summary_head
        model.drop_summary_head()
        if target == "timm" and model.image_processor.pads:
            timm_format.make_black_the_mean(model)
        sample = _Sample.of(model)
        exported = _WRITERS[target].write(model, draft).eval()
        if loses_head:  # Only now, so that the flag is not asked for where it would not help.
            _weigh_plain_head(source, target, plain_head)
        else:
            copy_scores(source, draft)
        answer = exported(sample.pixels)
        needs_timm = target == "transformers" and transformers_format.needs_timm(model.config)
        if needs_timm:
            logger.info("transformers runs this model through timm, so `pip install timm` wherever it is loaded")
        write_exported_card(source, draft, target, output.resolve().name, loses_head, needs_timm)
        return sample.difference(getattr(answer, "logits", answer), target)


def _require_expressible(model: ViTForImageClassification) -> None:
    """What neither timm nor transformers has."""
    config, bit_depth = model.config, model.image_processor.bit_depth
    if config.has_later_encoder:
        raise NotImplementedError("registers, rotary positions, a gated MLP or a norm before the blocks")
    if bit_depth != 16:
        raise NotImplementedError(f"the reading of {bit_depth}-bit images (bit_depth)")
    if config.patch_blocks:
        raise NotImplementedError("a head that scores each patch")
    if config.quantity:
        raise NotImplementedError("the scale and the interval of a value")
    if config.summary_head and not config.keeps_plain_head:
        raise NotImplementedError("a summary head with no plain head beside it")
    if config.merges_tokens:
        raise NotImplementedError("token merging (token_merging)")
    if config.head_hidden_size is not None:
        raise NotImplementedError("an MLP head (head_hidden_size)")


def _weigh_plain_head(source: str | Path, target: str, is_accepted: bool) -> None:
    scores = StoredScores.of_model(source)
    if scores is None or scores.accuracy is None or scores.plain_head_accuracy is None:
        cost, is_slight = "has no score of its own, and may be far less accurate", False
    else:
        cost = f"scored {scores.plain_head_accuracy:.1%} where the model scored {scores.accuracy:.1%}"
        is_slight = round(100 * (scores.accuracy - scores.plain_head_accuracy), 2) <= _CLEAR_LOSS
    said = f"{target} cannot hold the summary head of {source}, and the plain head {cost}"
    if not (is_slight or is_accepted):
        raise ValueError(f"{said}; use --format onnx or standalone, which keep it, or accept that with --plain-head")
    logger.info(said)


@dataclass(frozen=True)
class _Sample:
    """A few random images, and our logits for them."""

    pixels: Tensor
    logits: Tensor
    merges_tokens: bool

    @classmethod
    def of(cls, model: ViTForImageClassification) -> "_Sample":
        processor = model.image_processor
        shape = 5, processor.num_channels, *processor.output_size
        pixels = processor.standardize(torch.randint(256, shape, generator=torch.Generator().manual_seed(0)))
        return cls(pixels, model(pixels, return_dict=True).logits, model.config.merges_tokens)

    def difference(self, theirs: Tensor, target: str) -> float:
        gaps = (theirs - self.logits).abs().amax(1)
        # Rounding can break a near tie between merges the other way, so there most images must agree, not all.
        gap = gaps.median() if self.merges_tokens else gaps.max()
        if not gap <= _TOLERANCE * max(1.0, self.logits.abs().max().item()):
            raise ValueError(
                f"the {target} export's logits differ from ours by {gaps.max():.2g}, so it was not kept; "
                f"try another version of {target}"
            )
        return gaps.max().item()
