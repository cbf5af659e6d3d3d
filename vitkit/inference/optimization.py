"""Search token merging and precision for the fastest variant that stays inside an accuracy budget."""

import copy
import json
import logging
import math
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..checkpoints.atomic import staged_model
from ..checkpoints.card import write_optimized_card
from ..checkpoints.onnx_format import require_onnx, to_onnx
from ..checkpoints.opening import open_classifier
from ..configuration import PRECISION_KEY
from ..data.columns import ReadOptions
from ..data.folders import NoClassFolders
from ..data.sources import load_data, load_unlabelled, pick_split
from ..data.splits import Split
from ..machine import map_ahead, pick_device
from ..modeling import ViTForImageClassification
from ..repository import read_json
from ..vit import patch_grid
from .classifier import ONNX_FILE
from .comparison import loss_against, race, run
from .engines import Engine, OnnxEngine, TorchEngine
from .quantization import has_fp8, to_int8

_MERGED_SHARES = 0, 0.25, 0.37, 0.5, 0.62, 0.74, 0.86, 1  # of all patches, by the end of the last block
_CALIBRATION_IMAGES, _FEWEST_IMAGES = 32, 20
logger = logging.getLogger("vitkit")


def choose_images(source: str, options: ReadOptions, name: str | None, limit: int) -> Split:
    """A test split is used only if it is asked for, or is all there is, since this is a kind of tuning."""
    try:
        data = load_data(source, options)
    except NoClassFolders:
        logger.info("the images have no labels, so the budget is on the share of answers that change")
        return load_unlabelled(source).sample(limit)
    name = name or next((name for name in ("validation", "train") if name in data.splits), None)
    return data.splits[pick_split(data, name, source)].sample(limit)


@dataclass
class _Candidate:
    precision: str
    merges: int
    speed: dict[str, Any] = field(default_factory=dict)
    search: dict[str, Any] | None = None
    confirmation: dict[str, Any] | None = None

    @property
    def name(self) -> str:
        return f"{self.precision}, {self.merges} merges" if self.merges else self.precision.replace("fp32", "exact")

    def record(self) -> dict[str, Any]:
        settings = {"name": self.name, "precision": self.precision, "token_merging": self.merges}
        return settings | self.speed | {"search": self.search, "confirmation": self.confirmation}


class _Search:
    def __init__(
        self, model: ViTForImageClassification, images: Split, device: torch.device, seed: int, scratch: Path
    ) -> None:
        self.model, self.device, self.scratch = model.to(device), device, scratch
        self.multi_label = model.config.problem_type == "multi_label_classification"
        labelled = images.labels[0] is not None
        targets = torch.from_numpy(images.targets(model.config.labels, self.multi_label)) if labelled else None
        pixels = np.stack(list(map_ahead(model.image_processor.pixels, images)))
        # Copies of an image go to the same half, or the confirmation would not be on unseen images.
        _, group = np.unique([hash(image.tobytes()) for image in pixels], return_inverse=True)
        _, first = np.unique(group, return_index=True)
        place = np.random.default_rng(seed).permutation(len(pixels))[first][group]
        if len(first) < _FEWEST_IMAGES:
            raise ValueError(f"{len(first)} different images are too few to measure on; give at least {_FEWEST_IMAGES}")
        order = np.argsort(place, kind="stable")
        halves = np.split(order, [np.count_nonzero(place < np.median(place))])
        self.pixels = [torch.from_numpy(pixels[half]) for half in halves]
        self.targets = [None if targets is None else targets[half] for half in halves]
        self.exact, self.exact_logits = TorchEngine(model, device), dict[int, Tensor]()
        self._int8: ViTForImageClassification | None = None

    def graph(self, candidate: _Candidate) -> Path:
        path = self.scratch / f"{candidate.merges}.onnx"
        if not path.exists():
            sample = self.model.image_processor.standardize(self.pixels[0][:_CALIBRATION_IMAGES])
            self._int8 = self._int8 or to_int8(self.model, sample)
            self._int8.config.token_merging = candidate.merges
            path.write_bytes(to_onnx(self._int8, any_batch=False))
        return path

    def engine(self, candidate: _Candidate) -> Engine:
        if candidate.precision == "int8":
            return OnnxEngine(self.graph(candidate), self.model.image_processor)
        variant = copy.deepcopy(self.model, {id(parameter): parameter for parameter in self.model.parameters()})
        variant.config.token_merging = candidate.merges
        return TorchEngine(variant, self.device, candidate.precision)

    def loss(self, engine: Engine, half: int) -> dict[str, Any]:
        if half not in self.exact_logits:
            self.exact_logits[half] = run(self.exact, self.pixels[half])
        exact = self.exact_logits[half]
        logits = exact if engine is self.exact else run(engine, self.pixels[half])
        return loss_against(logits, exact, self.targets[half], self.multi_label)

    def measure(self, candidate: _Candidate) -> _Candidate:
        engine = self.exact if candidate.name == "exact" else self.engine(candidate)
        candidate.speed = race(engine, self.exact, self.pixels[0])
        if candidate.speed["faster"] or engine is self.exact:
            candidate.search = self.loss(engine, 0)
        lost = f", {candidate.search['drop']:.1f} lost" if candidate.search else ""
        logger.info(f"{candidate.name}: {candidate.speed['speedup']:.2f}x{lost}")
        return candidate


def _within(loss: dict[str, Any], budget: float) -> bool:
    return bool(loss["finite"] and max(loss["drop"], loss["expected_drop"]) <= budget)


def _precisions(device: torch.device) -> list[str]:
    """Likely fastest first."""
    if device.type != "cpu":
        half = "bf16" if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        return [*["fp8"] * has_fp8(device), half, "fp32"]
    try:
        require_onnx()
    except ImportError as error:
        logger.warning(f"int8 is left out of the search: {error}")
        return ["fp32"]
    return ["int8", "fp32"]


def optimize(source: str, images: Split, budget: float, output: Path, device: str | None, seed: int) -> dict[str, Any]:
    """Search on half of the images, confirm on the other half, and save the winner, or else the exact model."""
    model = open_classifier(source)
    config = model.config
    if config.problem_type == "regression":
        raise ValueError(f"{source} is a regression model, and the budget is on classes; set token_merging yourself")
    config.token_merging = 0
    patches = math.prod(patch_grid(config.image_size, config.patch_size))
    ladder = sorted({round(share * patches / config.num_hidden_layers) for share in _MERGED_SHARES})
    with tempfile.TemporaryDirectory() as scratch:
        search = _Search(model, images, pick_device(device), seed, Path(scratch))
        exact = search.measure(_Candidate("fp32", 0))
        tried, passed = [exact], list[_Candidate]()
        for precision in _precisions(search.device):
            for merges in ladder[precision == "fp32" :]:
                # Merging cannot speed a model up by more than the share of the work that it removes.
                ceiling = 1 / (1 - merges * config.num_hidden_layers / patches / 2)
                if precision == "fp32" and any(each.speed["speedup"] > ceiling for each in passed):
                    continue
                tried.append(candidate := search.measure(_Candidate(precision, merges)))
                if candidate.search and not _within(candidate.search, budget):
                    break
                if candidate.search:
                    passed.append(candidate)
                elif not merges:
                    break  # This precision is no faster on this machine.
        winner = exact
        for candidate in sorted(passed, key=lambda each: -each.speed["speedup"]):
            logger.info(f"confirming {candidate.name} on the other images")
            candidate.confirmation = search.loss(search.engine(candidate), 1)
            if candidate.confirmation["finite"] and candidate.confirmation["drop"] <= budget:
                winner = candidate
                break

        confirmed = winner.confirmation or {"drop": 0.0, "interval": [0.0, 0.0]}
        result = {
            "chosen": winner.name,
            "improved": winner is not exact,
            "precision": winner.precision,
            "token_merging": winner.merges,
            "speedup": winner.speed["speedup"],
            "drop": confirmed["drop"],
            "interval": confirmed["interval"],
            "max_drop": budget,
            "labelled": search.targets[0] is not None,
            "device": search.device.type,
            "search_images": len(search.pixels[0]),
            "confirmation_images": len(search.pixels[1]),
            "candidates": [candidate.record() for candidate in tried],
        }
        graph = search.graph(winner) if winner.precision == "int8" else None
        config.token_merging = winner.merges
        with staged_model(output) as draft:
            model.save_pretrained(draft)
            settings = read_json(draft / "config.json") | {PRECISION_KEY: winner.precision}
            (draft / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
            (draft / "optimized.json").write_text(json.dumps(result, indent=2) + "\n")
            write_optimized_card(draft, source, result)
            if graph:
                shutil.move(graph, draft / ONNX_FILE)
    return result | {"output": str(output)}
