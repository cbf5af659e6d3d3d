"""Search token merging and precision for the fastest variant that stays inside an accuracy budget."""

import json
import logging
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from ..configuration import PRECISION_KEY, ViTConfig
from ..data.columns import ReadOptions
from ..data.folders import NoLabels
from ..data.sources import load_data, load_unlabelled_splits, pick_split
from ..data.splits import Split
from ..formats.onnx_format import require_onnx
from ..formats.opening import open_classifier
from ..hub.card import write_optimized_card
from ..inference.engines.fp8 import has_fp8
from ..machine import pick_device
from ..modeling import ViTForImageClassification
from ..outputs import output_folder
from ..ownership import CARD, INT8_GRAPH, MODEL_FILES, SEARCH_RECORD
from ..repository import read_json
from ..task import Task
from .candidates import Bench, Candidate
from .schedules import merging_schedule, share_saved

_SAVINGS = 0.12, 0.2, 0.27, 0.33, 0.39, 0.45, 0.52  # shares of the arithmetic; three trials find the limit among seven
logger = logging.getLogger("vitkit")


def choose_images(source: str, options: ReadOptions, name: str | None, limit: int) -> Split:
    """A test split is used only if it is asked for, or is all there is, since this is a kind of tuning."""
    try:
        data = load_data(source, options)
    except NoLabels:
        logger.info("the images have no labels, so the budget is on the share of answers that change")
        data = load_unlabelled_splits(Path(source).expanduser())
    name = name or next((name for name in ("validation", "train") if name in data.splits), None)
    return data.splits[pick_split(data, name, source)].sample(limit)


def _precisions(device: torch.device) -> list[str]:
    """Likely fastest first, and fp32 last."""
    if device.type != "cpu":
        half = "bf16" if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        return [*["fp8"] * has_fp8(device), half, "fp32"]
    try:
        require_onnx()
    except ImportError as error:
        logger.warning(f"int8 is left out of the search: {error}")
        return ["fp32"]
    return ["int8", "fp32"]


def _ladder(config: ViTConfig, precision: str) -> list[Candidate]:
    """No merging, then ever more. A small model has fewer different rungs."""
    if config.rotary_base is not None:  # A merged token would have no position.
        return [Candidate(precision)]
    schedules = {share_saved(config, each): each for each in (merging_schedule(config, s) for s in _SAVINGS)}
    return [Candidate(precision), *(Candidate(precision, each, saving) for saving, each in schedules.items() if saving)]


def _too_lossy(candidate: Candidate, budget: float) -> bool:
    """On the evidence so far."""
    search, confirmation = candidate.search, candidate.confirmation
    if search and not (search["finite"] and max(search["drop"], search["expected_drop"]) <= budget):
        return True
    return confirmation is not None and not (confirmation["finite"] and confirmation["drop"] <= budget)


def _next_rung(ladder: list[Candidate], budget: float, best: Candidate | None) -> Candidate | None:
    """The one to measure next, by bisection: each rung loses more than the one below, and is faster."""
    plain = ladder[0]
    if not plain.speed:
        return plain
    if not plain.search or not plain.search["finite"] or plain.search["expected_drop"] > budget:
        return None  # This precision is no faster on this machine, or too coarse for this model.
    to_beat = best.speed["speedup"] if best and best.precision != plain.precision else 1.0
    untried: list[Candidate] = []
    for rung in ladder[1:]:
        if _too_lossy(rung, budget):
            break
        if rung.speed:
            untried.clear()
        elif plain.speed["speedup"] / (1 - rung.saving) > to_beat:  # The most that merging could give.
            untried.append(rung)
    return untried[len(untried) // 2] if untried else None


def _search(bench: Bench, ladders: list[list[Candidate]], budget: float) -> Candidate | None:
    """The fastest candidate that fits the budget on both halves. One that fails the second reopens the search."""
    while True:
        fitting = [c for ladder in ladders for c in ladder if c.speed.get("faster") and not _too_lossy(c, budget)]
        best = max(fitting, key=lambda each: each.speed["speedup"], default=None)
        rungs = (_next_rung(ladder, budget, best) for ladder in ladders)
        rung = next(filter(None, rungs), None)
        if rung:
            bench.measure(rung)
        elif best and not best.confirmation:
            bench.confirm(best)
        else:
            return best


def optimize(
    source: str, images: Split, budget: float, output: Path, device: str | None, seed: int, overwrite: bool = False
) -> dict[str, Any]:
    """Search on half of the images, confirm on the other half, and save the winner, or else the exact model."""
    files = *MODEL_FILES, CARD, SEARCH_RECORD, INT8_GRAPH
    with output_folder(output, overwrite, files) as folder, tempfile.TemporaryDirectory() as scratch:
        model = open_classifier(source)
        if model.config.task is Task.REGRESSION:
            raise ValueError(f"{source} is a regression model, and the budget is on classes; set token_merging")
        model.config.token_merging = 0
        bench = Bench(model, images, pick_device(device), seed, Path(scratch))
        ladders = [_ladder(model.config, precision) for precision in _precisions(bench.device)]
        exact = ladders[-1][0]
        bench.measure(exact)
        winner = _search(bench, ladders, budget) or exact
        tried = [exact, *(each for ladder in ladders for each in ladder if each.speed and each is not exact)]
        result = _summary(winner, tried, bench, budget)
        with folder.replacing() as draft:
            if winner.precision == "int8":
                shutil.move(bench.graph(winner), draft / INT8_GRAPH)
            _save_variant(model, winner, draft)
            (draft / SEARCH_RECORD).write_text(json.dumps(result, indent=2) + "\n")
            write_optimized_card(draft, output.resolve().name, source, result)
    return result | {"output": str(output)}


def _summary(winner: Candidate, tried: list[Candidate], bench: Bench, budget: float) -> dict[str, Any]:
    confirmed = winner.confirmation or {"drop": 0.0, "interval": [0.0, 0.0]}
    return {
        "chosen": winner.name,
        "improved": winner is not tried[0],
        "precision": winner.precision,
        "token_merging": winner.token_merging,
        "speedup": winner.speed["speedup"],
        "drop": confirmed["drop"],
        "interval": confirmed["interval"],
        "max_drop": budget,
        "labelled": bench.targets[0] is not None,
        "device": bench.device.type,
        "search_images": len(bench.pixels[0]),
        "confirmation_images": len(bench.pixels[1]),
        "candidates": [candidate.record() for candidate in tried],
    }


def _save_variant(model: ViTForImageClassification, variant: Candidate, folder: Path) -> None:
    model.config.token_merging = variant.token_merging
    model.save_pretrained(folder)
    settings = read_json(folder / "config.json") | {PRECISION_KEY: variant.precision}
    (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
