"""Search shapes, precision and token merging for the fastest variant that stays inside an accuracy budget."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..data.sources import is_several
from ..formats.destination import model_paths, require_apart
from ..formats.network_graph import ACTIVATIONS
from ..formats.onnx_format import require_onnx
from ..formats.opening import note_precision
from ..hub.card import write_optimized_card
from ..inference.engines.fp8 import has_fp8
from ..repository import keep_records_at_home
from ..support.machine import fast_half_precision
from ..support.outputs import output_folder, write_json
from ..support.ownership import CARD, INT8_GRAPH, MODEL_FILES, SEARCH_RECORD, TRAINING_SET
from ..training.time_limit.clock import Clock
from .candidates import Candidate, Evaluator, model_for
from .original import prepare
from .reshaping import Reshaper
from .schedules import merging_schedule, share_saved
from .validation import JudgedOn, ValidationOptions, ValidationSet

_BUILDING_IMAGES, _TRIAL_IMAGES = 48, 48  # as long as which a first build may take; the fewest worth a trial
_SAVINGS = 0.12, 0.2, 0.27, 0.33, 0.39, 0.45  # shares of the arithmetic; with none, three trials find the limit
logger = logging.getLogger("vitkit")


def optimize(
    source: str, options: ValidationOptions, max_drop: float, output: Path, clock: Clock, overwrite: bool = False
) -> dict[str, Any]:
    """Save the winner, or else the exact model."""
    files = *MODEL_FILES, CARD, SEARCH_RECORD, INT8_GRAPH, TRAINING_SET
    sources = options.data if is_several(options.data) else [options.data]
    paths = [each for each in (*sources, options.unlabelled) if isinstance(each, str | Path)]
    require_apart(output, [*paths, *model_paths(source)])
    with output_folder(output, overwrite, files, inputs=[source, *paths]) as folder:
        original = prepare(source, options, max_drop, clock, output)
        reshaper, validation = Reshaper(original), original.validation
        cheapest = reshaper.cheapest()
        shapes = [original.shape, cheapest] if cheapest.name else [original.shape]
        evaluators = [Evaluator(shape, original.baseline) for shape in shapes]
        winner, tried = _search(evaluators, may_merge=validation.kind is not JudgedOn.LEARNT)
        result = _summary(winner, tried, validation) | {"shapes": reshaper.tried}
        with folder.replacing() as draft:
            _save(winner, draft)
            write_json(draft / SEARCH_RECORD, result)
            write_optimized_card(draft, output.resolve().name, source, result, winner.evaluator.shape.backbone)
        keep_records_at_home(output)
    # optimized.json is shared, so it has no paths.
    return result | {"output": str(output), "skipped": validation.skipped}


def _precisions(device: torch.device) -> list[str]:
    """Likely fastest first, and fp32 last."""
    unquantised = ["bf16", "fp32"] if fast_half_precision(device) else ["fp32"]
    if device.type != "cpu":
        halved = unquantised if "bf16" in unquantised else ["fp16", "fp32"]
        return ["fp8", *halved] if has_fp8(device) else halved
    try:
        require_onnx()
    except ImportError as error:
        logger.warning(f"int8 is left out of the search: {error}")
        return unquantised
    return ["int8", *unquantised]


def ladder_for(evaluator: Evaluator, precision: str) -> list[Candidate]:
    """No merging, then ever more. A small model has fewer different rungs."""
    config = evaluator.shape.model.config
    if config.rotary_base is not None:  # A merged token would have no position.
        return [Candidate(evaluator, precision)]
    schedules = {share_saved(config, each): each for each in (merging_schedule(config, s) for s in _SAVINGS)}
    merging = [Candidate(evaluator, precision, schedule, saving) for saving, schedule in schedules.items() if saving]
    return [Candidate(evaluator, precision), *merging]


def _search(evaluators: list[Evaluator], may_merge: bool) -> tuple[Candidate, list[Candidate]]:
    """The winner, and all that were measured. The first shape is the model as it came, and the last the cheapest."""
    tried = [Candidate(evaluator, "fp32") for evaluator in evaluators]
    for plain in tried:
        plain.evaluator.measure(plain, to_beat=1)
    for evaluator, plain in reversed(list(zip(evaluators, tried, strict=True))):
        for precision in _precisions(evaluator.baseline.exact.engine.device):
            activation = evaluator.shape.model.config.hidden_act
            if precision == "int8" and activation not in ACTIVATIONS:
                logger.warning(f"int8 is left out of the search: it cannot run the activation {activation}")
                continue
            ladder = ladder_for(evaluator, precision)[: None if may_merge else 1]
            best = _fastest(tried)
            if precision == "fp32":  # Here the gain is at most the arithmetic that is saved.
                needed = 1 - plain.speed["speedup"] / best.speed["speedup"]
                ladder = [rung for rung in ladder[1:] if rung.saving > needed]
            if not best.is_plain:  # Then merging is what set the limit, and it costs the same at any precision.
                too_much = min((each.saving for each in tried if each.is_too_lossy and each.saving), default=1)
                ladder = [rung for rung in ladder if rung.saving < too_much]
            tried += _bisect(ladder, tried)
        if not _fastest(tried).is_plain:
            break  # The model as it came would be slower at the same precision.
    return _fastest(tried), tried


def _fastest(candidates: list[Candidate]) -> Candidate:
    return max((each for each in candidates if each.fits), key=lambda each: each.speed["speedup"])


def _bisect(ladder: list[Candidate], tried: list[Candidate]) -> list[Candidate]:
    """Returns the rungs that it measured. Each rung loses more than the one below, and is faster.

    Time that is short takes off the top rungs. A cheaper shape starts at the bottom, since it may have used up the
    budget, and the model as it came must then have its turn.
    """
    measured: list[Candidate] = []
    while ladder and (trials := _trials_left(tried + measured)):
        ladder = ladder[: 2 ** min(trials, len(ladder)) - 1]
        evaluator = ladder[0].evaluator
        middle = 0 if evaluator.shape.name and not ladder[0].saving else (len(ladder) - 1) // 2
        rung, seconds = ladder[middle], evaluator.baseline.clock.left / min(len(ladder).bit_length(), 2)
        evaluator.measure(rung, _fastest(tried + measured).speed["speedup"], seconds)
        measured.append(rung)
        ladder = ladder[:middle] if rung.is_too_lossy else ladder[middle + 1 :]
    return measured


def _trials_left(tried: list[Candidate]) -> int:
    """Each builds a variant and runs a few images, and the winner is built once more."""
    clock, rate = tried[0].evaluator.baseline.clock, _fastest(tried).speed["images_per_second"]
    building = next((each.seconds_to_build for each in reversed(tried) if not each.is_plain), _BUILDING_IMAGES / rate)
    return max(0, int((clock.left - building) / (building + _TRIAL_IMAGES / rate)))


def _summary(winner: Candidate, tried: list[Candidate], validation: ValidationSet) -> dict[str, Any]:
    baseline, config = winner.evaluator.baseline, winner.evaluator.shape.model.config
    improved = winner is not tried[0]
    loss = winner.overall if improved and winner.overall else {"drop": 0.0, "interval": [0.0, 0.0], "most_drop": 0.0}
    rejected = [each.overall for each in tried if each.overall and each.is_too_lossy and not each.saving]
    return {
        "chosen": winner.name,
        "improved": improved,
        "precision": winner.precision,
        "token_merging": winner.token_merging,
        "student": winner.evaluator.shape.backbone is not None,
        "blocks": config.num_hidden_layers,
        "image_size": list(winner.evaluator.shape.model.image_processor.output_size),
        "speedup": winner.speed["speedup"],
        "drop": loss["drop"],
        "interval": loss["interval"],
        "judged_on": validation.kind.value,
        "most_drop": loss["most_drop"] if validation.kind is JudgedOn.NEW else None,  # on new images
        "max_drop": baseline.max_drop,
        # Some variant seems to lose little, and only the uncertainty rules it out.
        "too_few_images": any(each["expected_drop"] <= baseline.max_drop / 2 for each in rejected),
        "out_of_time": not _trials_left(tried) and winner.is_plain,
        "labelled": baseline.reference.targets is not None,
        "device": baseline.exact.engine.device.type,
        "images": loss.get("count", len(baseline.images)),
        "skipped_images": len(validation.skipped),
        "candidates": [candidate.record() for candidate in tried],
    }


def _save(winner: Candidate, folder: Path) -> None:
    shape = winner.evaluator.shape
    if winner.precision == "int8":
        (folder / INT8_GRAPH).write_bytes(winner.evaluator.graph(winner))
    # Without merging, the bias is the graph's alone, and these weights run in fp32.
    is_exact_in_fp32 = winner.precision == "int8" and not winner.saving
    (shape.model if is_exact_in_fp32 else model_for(shape.model, winner)).save_pretrained(folder)
    note_precision(folder, winner.precision)
    if shape.known is not None:
        habits = shape.known.habits and shape.known.habits.allowing(winner.strangeness)
        replace(shape.known, farthest=shape.known.farthest + winner.displacement, habits=habits).save(folder)
