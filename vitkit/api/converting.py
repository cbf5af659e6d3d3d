"""The commands that weigh a model, or make another form of it."""

import time
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any

from ..data.options import ReadOptions
from ..results.optimization import Optimization
from ..results.sharing import Export
from ..support.common_options import Device, ImageSize, Model, Overwrite, Seed, SkipUnreadable
from ..support.costs import model_costs
from ..support.options import choice, number, path, switch, text, whole
from ..support.presets import PRESETS
from ..support.text import first_few
from . import results
from .arguments import Arguments, command
from .shared import Data


@dataclass(frozen=True, kw_only=True)
class TokensArgs(Arguments):
    model: Annotated[str, text("gives the values left out", "PRESET")] = "vit-base"
    image_size: ImageSize = None
    patch_size: Annotated[int | None, whole()] = None
    channels: Annotated[int, whole()] = 3
    embed_dim: Annotated[int | None, whole()] = None
    layers: Annotated[int | None, whole()] = None
    classes: Annotated[int, whole()] = 1000
    frames: Annotated[int, whole("also give the patch tokens of this many video frames")] = 1


@command(TokensArgs, uses_torch=False)
def tokens(args: TokensArgs) -> results.Costs:
    """Count a ViT's tokens, parameters and FLOPs."""
    if args.model not in PRESETS:
        raise ValueError(f"--model {args.model} is not a preset; choose among {first_few(PRESETS, 99)}")
    preset = PRESETS[args.model]
    width = args.embed_dim or preset["hidden_size"]
    sides: Any = args.image_size or [preset["image_size"]] * 2
    costs = model_costs(
        sides,
        args.patch_size or preset["patch_size"],
        args.channels,
        width,
        args.layers or preset["num_hidden_layers"],
        width * preset["intermediate_size"] // preset["hidden_size"],
        args.classes,
        preset["use_distillation_token"],
    )
    if args.frames > 1:
        costs["context_tokens"] = args.frames * costs["num_patches"]
    return results.Costs(**costs, output=None)


@dataclass(frozen=True)
class OptimizeArgs(ReadOptions, Arguments):
    model: Model
    data: Data
    _: KW_ONLY
    max_drop: Annotated[float, number("accuracy to give up at most, in points", "POINTS")]
    output: Annotated[str | Path, path("the faster model's folder", "DIR")]
    split: Annotated[str | None, text("default: validation and train, as far as they can judge the model")] = None
    unlabelled: Annotated[str | Path | None, path("images to calibrate int8 on; default: some of DATA", "DIR")] = None
    time_limit: Annotated[float, number("search for this long at most", "MINUTES", "minutes", above=0)] = 3
    max_images: Annotated[int, whole(least=20)] = 1000
    seed: Seed = 0
    overwrite: Overwrite = False
    skip_unreadable: SkipUnreadable = False
    device: Device = None


@command(OptimizeArgs)
def optimize(args: OptimizeArgs) -> Optimization:
    """Find the fastest variant in an accuracy budget."""
    started = time.monotonic()
    from ..optimization import search
    from ..optimization.judges import JudgingData
    from ..support.machine import pick_device
    from ..training.time_limit.clock import Clock

    data = JudgingData(args.data, args, args.split, args.max_images, args.seed, args.skip_unreadable, args.unlabelled)
    output, clock = Path(args.output), Clock(args.time_limit, started, pick_device(args.device))
    return search.optimize(str(args.model), data, args.max_drop, output, clock, args.overwrite)


@dataclass(frozen=True)
class ExportArgs(Arguments):
    model: Model
    _: KW_ONLY
    format: Annotated[str, choice(("transformers", "timm", "onnx", "standalone", "web"))]
    output: Annotated[str | Path, path("a folder, or a file for onnx", "PATH")]
    plain_head: Annotated[bool, switch("accept the accuracy that is lost without the summary head")] = False
    exact: Annotated[bool, switch("give a standalone export exact weights, of four times the size")] = False
    overwrite: Overwrite = False


@command(ExportArgs)
def export(args: ExportArgs) -> Export:
    """Write a model for use without vitkit, and check it."""
    from ..deploying.site import export_site
    from ..deploying.standalone import export_standalone
    from ..formats.exporting import export_model

    output = Path(args.output)
    if args.format == "web":
        if args.exact:
            raise ValueError("a site always has 8-bit weights; drop --exact, or use --format standalone")
        difference = export_site(args.model, output, args.overwrite)
    elif args.format == "standalone":
        difference = export_standalone(args.model, output, args.overwrite, args.exact)
    else:
        difference = export_model(args.model, args.format, output, args.overwrite, args.plain_head)
    return Export(args.format, difference, output=output)
