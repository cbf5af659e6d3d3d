"""Leave vitkit. An export gets its name only after the target library has reproduced our logits from it."""

from pathlib import Path

import torch
from torch import Tensor

from ..outputs import require_new_file, require_vacant, staged_file, staged_model
from . import onnx_format, timm_format, transformers_format
from .opening import open_classifier

_TOLERANCE = 1e-4  # of the largest logit, or of 1 if that is more


def export_model(source: str | Path, target: str, output: Path, overwrite: bool = False) -> float:
    """Return the largest difference between the exported model's logits and ours."""
    (require_new_file if target == "onnx" else require_vacant)(output, overwrite)
    if Path(source).resolve() == output.resolve():
        raise ValueError(f"{output} is the model itself; choose another output")
    model = open_classifier(source)
    processor, config = model.image_processor, model.config
    shape = 5, processor.num_channels, *processor.output_size
    x = processor.standardize(torch.randint(256, shape, generator=torch.Generator().manual_seed(0)))
    ours = model(x, return_dict=True).logits

    def check(theirs: Tensor) -> float:
        gaps = (theirs - ours).abs().amax(1)
        # Rounding can break a near tie between merges the other way, so there most images must agree, not all.
        gap = gaps.median() if config.merges_tokens else gaps.max()
        if not gap <= _TOLERANCE * max(1.0, ours.abs().max().item()):
            raise ValueError(
                f"the {target} export's logits differ from ours by {gaps.max():.2g}, so it was not kept; "
                f"try another version of {target}"
            )
        return gaps.max().item()

    created = not output.exists()
    try:
        if target == "onnx":
            with staged_file(output) as draft:
                draft.write_bytes(onnx_format.to_onnx(model))
                session = onnx_format.open_session(draft)
                parts = [session.run(None, {"pixel_values": part.numpy()})[0] for part in x.split([1, 4])]
                return check(torch.cat([torch.from_numpy(part) for part in parts]))
        if config.merges_tokens:
            raise NotImplementedError("token merging (token_merging)")
        if config.head_hidden_size is not None:
            raise NotImplementedError("an MLP head (head_hidden_size)")
        with staged_model(output) as draft, torch.no_grad():
            theirs = {"timm": timm_format, "transformers": transformers_format}[target].write(model, draft).eval()(x)
            return check(getattr(theirs, "logits", theirs))
    except NotImplementedError as feature:
        other = "keep it as a vitkit model" if target == "onnx" else "use --format onnx"
        raise ValueError(f"{target} cannot express {feature}, which {source} has; {other}") from None
    finally:
        if created and output.is_dir() and not any(output.iterdir()):
            output.rmdir()
