"""The commands and their flags."""

import argparse
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from .. import __version__
from ..training.methods import METHODS
from . import commands

_DATA = "a folder or archive of images, a manifest (CSV, .xlsx, JSON Lines), Parquet files or a Hub dataset id"
_MODEL = "a model's folder or Hub id"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"vitkit: error: {message}; see `{self.prog} --help`\n")


def _whole(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) < 2**32:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} up")
        return int(text)

    return parse


_count = _whole(1)


def _port(text: str) -> int:
    if _count(text) >= 2**16:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port; those end at 65535")
    return int(text)


def _path(text: str) -> str:
    """A shell leaves ~ alone in quotes and after =, and on Windows everywhere."""
    return os.path.expanduser(text)  # noqa: PTH111  (Path would also tidy a Hub id or a URL)


def _file(text: str) -> Path:
    return Path(_path(text))


def _amount(text: str) -> float:
    try:
        if 0 <= float(text) < float("inf"):
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up")


class _Size(argparse.Action):
    """224, 224x320 or 224 320, as [height, width]."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: str | None = None) -> None:
        match = re.fullmatch(r"([1-9]\d*)(?:[x, ]([1-9]\d*))?", " ".join(values).lower())
        if not match:
            parser.error(f"{option} takes a side such as 224, or a height and width such as 224x320")
        else:
            setattr(namespace, self.dest, [int(match[1]), int(match[2] or match[1])])


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="vitkit", description="Train, run and share Vision Transformers. Start with `vitkit demo`.")
    parser.add_argument("--version", action="version", version=f"vitkit {__version__}")
    choices = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *shared: Callable[[Any], None]) -> Callable[..., Any]:
        sub = choices.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(run=getattr(commands, name))
        sub.add_argument("--json", action="store_true", help="print JSON on standard output")
        for add_flags in shared:
            add_flags(sub)
        return sub.add_argument

    add = command("demo", "train, save and reload a small model on bundled digits, offline", _overwrite)
    add("--output", type=_file, default=Path("vitkit-demo"), metavar="DIR", help="default: vitkit-demo")

    command("train", "turn labelled images into a Hub-ready model folder", _training, _overwrite, _device, _reading)

    add = command("evaluate", "score a model on labelled images", _model, _data, _running, _reading, _overwrite)
    add("--split", help="train, validation or test (default: the last of these that exists)")
    add("--report", type=_file, metavar="FILE.html", help="also write a self-contained page")
    add("--skip-unreadable", action="store_true", help="score the rest, and list what was skipped")

    summary = "fit a model's scores, and the thresholds of --abstain, to labelled images"
    add = command("calibrate", summary, _model, _data, _device, _reading, _overwrite)
    add("--output", type=_file, metavar="DIR", help="default: the model's own folder")
    add("--split", help="default: validation, or else images that the model was not trained on")
    add("--target-accuracy", type=_amount, default=0.95, metavar="X", help="of the sure answers (default: 0.95)")
    add("--skip-unreadable", action="store_true", help="use the rest, and list what was skipped")

    add = command("predict", "label files and folders", _model, _paths, _running, _overwrite)
    add("--top-k", type=_count, default=5, metavar="K", help="labels to give for each image (default: 5)")
    add("--csv", type=_file, metavar="FILE", help="also write a table")
    add("--abstain", action="store_true", help="say whether each answer is sure, unsure or unknown")
    add("--sort-into", type=_file, metavar="DIR", help="copy each file into a folder for its class")
    add("--link", action="store_true", help="with --sort-into, make links in place of copies")

    add = command("review", "find wrong labels, near-duplicates and outliers", _data, _device, _reading, _overwrite)
    add("--report", type=_file, metavar="FILE.html", help="also write a page on which to correct the labels")
    add("--split", help="train, validation, test or all (default: all but test)")
    add("--model", type=_path, metavar="M", help="whose features to use (default: the backbone that train uses)")
    add("--skip-unreadable", action="store_true", help="review the rest, and list what was skipped")

    add = command("serve", "open a web page and an HTTP API for a model", _model, _device)
    add("--host", default="127.0.0.1", help="0.0.0.0 lets other computers in (default: 127.0.0.1)")
    add("--port", type=_port, default=7860, metavar="N", help="default: 7860")

    command("inspect", "show what train would read, and what is wrong with it", _data, _reading)

    add = command("tokens", "count a ViT's tokens, parameters and FLOPs")
    add("--model", default="vit-base", metavar="PRESET", help="gives the values left out (default: vit-base)")
    add("--image-size", nargs="+", action=_Size, metavar="SIZE", help="a side, or HEIGHTxWIDTH")
    add("--patch-size", type=_count, metavar="N")
    add("--channels", "--in-channels", type=_count, default=3, metavar="N")
    add("--embed-dim", "--hidden-size", type=_count, metavar="N")
    add("--layers", "--num-layers", type=_count, metavar="N")
    add("--classes", "--num-classes", type=_count, default=1000, metavar="N")
    add("--frames", type=_count, default=1, metavar="N", help="also give the patch tokens of this many video frames")

    add = command("explain", "draw where a model looked", _model, _device, _overwrite)
    add("image", type=_path, metavar="IMAGE")
    add("--output", type=_file, required=True, metavar="FILE.png")
    add("--method", choices=("gradient", "rollout"), default="gradient", help="gradient is specific to a class")
    add("--label", help="the class to explain (default: the predicted one)")

    add = command("embed", "write one vector per image to Parquet", _model, _paths, _running, _overwrite)
    add("--output", type=_file, required=True, metavar="FILE.parquet")

    add = command(
        "optimize", "find the fastest variant in an accuracy budget", _model, _data, _device, _reading, _overwrite
    )
    add("--max-drop", type=_amount, required=True, metavar="POINTS", help="accuracy to give up at most, in points")
    add("--output", type=_file, required=True, metavar="DIR")
    add("--split", help="default: validation and train, as far as they can judge the model")
    add("--max-images", type=_whole(20), default=1000, metavar="N", help="default: 1000")
    add("--seed", type=_whole(0), default=0, metavar="N")
    add("--skip-unreadable", action="store_true", help="measure on the rest, and list what was skipped")

    add = command("export", "write a model for use without vitkit, and check it", _model, _overwrite)
    add("--format", choices=("transformers", "timm", "onnx", "standalone"), required=True)
    add("--output", type=_file, required=True, metavar="PATH", help="a folder, or a file for onnx")
    add("--plain-head", action="store_true", help="accept the accuracy that is lost without the summary head")

    add = command("push", "share a model folder on the Hugging Face Hub", _visibility)
    add("folder", type=_file, metavar="DIR")
    add("repo", metavar="REPO", help="your-name/model-name")
    add("--overwrite", action="store_true", help="replace files in REPO that vitkit did not write")
    add("--space", action="store_true", help="also publish the page of `vitkit serve`, as a Space of the same name")

    add = command("refresh", "replace a saved model's code with this release's; its answers stay")
    add("folder", type=_file, metavar="DIR")

    add = command("cache", "show where encoded images and unpacked archives are kept")
    add("--clear", action="store_true", help="delete them")
    return parser


def _model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=_path, metavar="MODEL", help=_MODEL)


def _data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=_path, metavar="DATA", help=_DATA)


def _paths(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", type=_path, metavar="PATH", help="image files, or folders to search")


def _overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace what vitkit wrote there before")


def _visibility(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--private", action="store_true", default=None, help="push to a repository that only you can see")
    add("--public", dest="private", action="store_false", help="push in public, even on a private or gated base")


def _device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or mps (default: the best here)")


def _running(parser: argparse.ArgumentParser) -> None:
    _device(parser)
    add = parser.add_argument_group("speed").add_argument
    add("--batch-size", type=_count, metavar="N")
    add("--precision", choices=("fp32", "bf16", "fp16", "fp8"), help="default: fp32, or what optimize chose")
    add("--compile", action="store_true", help="compile the model, and on CUDA replay it as a graph")
    add("--gpu-decode", action="store_true", help="decode plain JPEGs on the GPU")


def _reading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading DATA (found out by default)").add_argument
    add("--image-column", metavar="NAME")
    add("--label-column", metavar="NAME", help="or one-hot, for a column of 0 and 1 per class")
    add("--split-column", metavar="NAME", help="or none")
    add("--label-separator", metavar="TEXT", help="between several labels in a cell, or none")
    add("--group-column", metavar="NAME", help="a patient, site or camera, whose images are never split up")
    add("--layout", metavar="NAME", help="how to read a folder, such as class-folders or split-folders")
    add("--encoding", metavar="NAME", help="of a manifest, or of the names in a zip")
    add("--image-folder", type=_path, metavar="DIR", help="where a manifest's images are now")
    add("--exact-labels", action="store_true", help="make a class of every label as written, and keep rows with none")
    add("--stream", action="store_true", help="read Parquet or a Hub dataset without copying it to disk")


def _training(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="?", type=_path, metavar="DATA", help=_DATA)
    parser.add_argument("--output", type=_file, required=True, metavar="DIR")
    add = parser.add_argument_group("what to train (chosen for the data and hardware by default)").add_argument
    add("--time-limit", type=_amount, metavar="MINUTES", help="search for the most accurate model in this time")
    add("--classes", metavar="NAMES", help='such as "cat,dog": a classifier from names alone, which DATA can refine')
    add("--crop", action="store_true", default=None, help="see the centre of each image, not the whole of it")
    add("--model", type=_path, metavar="M", help=f"{_MODEL}, or a preset to train from scratch, such as deit-small")
    add("--method", choices=("auto", *METHODS), help="which weights learn")
    add("--teacher", type=_path, metavar="T", help="any image classifier to learn from: a folder or Hub id")
    add("--unlabelled", "--unlabeled", type=_path, metavar="DIR", help="more images, for the teacher to label")
    add("--image-size", nargs="+", action=_Size, metavar="SIZE", help="a side, or HEIGHTxWIDTH")
    add("--channels", type=int, choices=(1, 3))
    add("--bit-depth", type=int, choices=range(8, 17), metavar="N", help="how many bits 16-bit files use, such as 12")
    add("--skip-unreadable", action="store_true", help="go on without unreadable files, and record them")
    add = parser.add_argument_group("how to train").add_argument
    add("--recipe", type=_path, metavar="R", help="fine-tune, quick, small-data, deit, three-augment, or a JSON file")
    add("--settings", type=_file, metavar="run.json", help="repeat an earlier run; other flags change it")
    add("--epochs", type=_count, metavar="N")
    add("--batch-size", type=_count, metavar="N", help="images per update, over all devices")
    add("--learning-rate", "--lr", type=_amount, metavar="X")
    add("--distillation", choices=("hard", "soft"))
    add("--flip", action=argparse.BooleanOptionalAction, help="mirror images (default: if the data shows it harmless)")
    add("--balance-classes", action="store_true", default=None, help="weight rare classes up")
    add("--seed", type=_whole(0), metavar="N")
    add("--target-accuracy", type=_amount, metavar="X", help="of the answers that --abstain calls sure (default: 0.95)")
    add = parser.add_argument_group("the run").add_argument
    add("--resume", action="store_true", help="continue from the last whole checkpoint")
    add("--push-to-hub", metavar="REPO")
    _visibility(parser)
    add("--report-to", action="append", default=[], metavar="LOGGER", help="tensorboard, wandb, mlflow, ...")
    add("--device-batch-size", type=_count, metavar="N", help="most images in memory at once; the rest accumulates")
    add("--cache-gib", type=_amount, default=1.0, metavar="X", help="memory for decoded images (default: 1)")
    add("--compile", action=argparse.BooleanOptionalAction, help="pays for long runs on CUDA (default: off)")
    add("--allow-pickle", action="store_true", help="accept a model or teacher that has only pytorch_model.bin")
