"""The commands that weigh a model, or make another form of it."""

from argparse import Namespace

from ...support.costs import model_costs
from ...support.presets import PRESETS
from ...support.text import first_few
from .. import tables
from .common import Output, read_options, start_libraries


def tokens(args: Namespace) -> Output:
    if args.model not in PRESETS:
        raise ValueError(f"--model {args.model} is not a preset; choose among {first_few(PRESETS, 99)}")
    preset = PRESETS[args.model]
    width = args.embed_dim or preset["hidden_size"]
    costs = model_costs(
        args.image_size or (preset["image_size"],) * 2,
        args.patch_size or preset["patch_size"],
        args.channels,
        width,
        args.layers or preset["num_hidden_layers"],
        width * preset["intermediate_size"] // preset["hidden_size"],
        args.classes,
        preset["use_distillation_token"],
    )
    costs |= {"context_tokens": args.frames * costs["num_patches"]} if args.frames > 1 else {}
    yield costs, tables.costs(costs)


def optimize(args: Namespace) -> Output:
    start_libraries()
    from ...optimization import search
    from ...optimization.judges import ValidationOptions

    options = ValidationOptions(
        args.data, read_options(args), args.split, args.max_images, args.seed, args.skip_unreadable
    )
    result = search.optimize(args.model, options, args.max_drop, args.output, args.device, args.overwrite)
    yield result, tables.optimization(result)


def export(args: Namespace) -> Output:
    start_libraries()
    from ...formats.exporting import export_model

    difference = export_model(args.model, args.format, args.output, args.overwrite, args.plain_head)
    result = {"format": args.format, "output": str(args.output), "max_logit_difference": difference}
    yield result, [f"Wrote {args.output}; in {args.format} its logits differ from ours by at most {difference:.1e}"]
