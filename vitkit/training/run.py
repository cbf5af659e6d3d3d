"""A whole run: from DATA to a model folder that is ready for the Hub."""

import logging
import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from transformers import set_seed

from ..evaluation import charts
from ..evaluation.metrics import Scorecard
from ..hub import publishing
from ..hub.card import write_card
from ..machine import pick_device
from ..outputs import OutputFolder, output_folder, remove, staged_file
from ..ownership import CARD, CONFUSION_CHART, CURVES_CHART, MODEL_FILES, NEXT_RUN_FILE, RUN_FILE
from .building import build_model
from .heads import fit_temperature
from .inputs import Inputs, read_inputs
from .loop.checkpoints import list_checkpoints
from .methods import get_method
from .methods.base import Fitted, Job
from .plan import plan
from .recipe import Recipe
from .records import Record, latest_record_file, new_record, read_record, require_same_run, write_record
from .settings import Options, Settings
from .teacher import Teacher

_WRITTEN = *MODEL_FILES, CARD, CONFUSION_CHART, CURVES_CHART, RUN_FILE, NEXT_RUN_FILE
logger = logging.getLogger("vitkit")


def train(source: Any, settings: Settings, output: Path, options: Options, changes: dict[str, Any]) -> dict[str, Any]:
    """Train, calibrate, save and perhaps push. `changes` alter the recipe.

    Returns the validation scores; of several processes, only the first does.
    """
    processes, device = _start_processes(options)
    with _claim(output, settings, options) if processes.is_main_process else nullcontext():
        earlier = _earlier_run(output, options)
        if options.push_to_hub and processes.is_main_process:
            publishing.prepare_repo(options.push_to_hub, options.private)
        inputs = read_inputs(source, settings)
        settings = plan(settings, changes, len(inputs.data.splits["train"]), device)
        record = new_record(settings, inputs.facts, inputs.skipped)
        if earlier:
            require_same_run(output, earlier, record)

        if earlier and "results" in earlier and (output / "config.json").exists():
            logger.info(f"{output} is already finished")
            results = earlier["results"]
        else:
            job = _job(inputs, settings, output, options, device)
            results = _carry_out(job, settings, record, processes, is_new=earlier is None)
        if not processes.is_main_process:
            return {}
        return results | _push(output, options)


def _start_processes(options: Options) -> tuple[PartialState, torch.device]:
    device = pick_device(options.device)
    if device.index:  # Trainer always takes the first.
        raise ValueError(f"train cannot use --device {device}; set CUDA_VISIBLE_DEVICES={device.index} instead")
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"  # It would leave the teacher empty in all processes but one.
    processes = PartialState(cpu=device.type == "cpu")
    return processes, processes.device if processes.num_processes > 1 else device


def _claim(output: Path, settings: Settings, options: Options) -> AbstractContextManager[OutputFolder]:
    """The model may be the output itself, since it stays whole until the new one is. Its checkpoints do not."""
    checkpoints = list_checkpoints(output)
    for model in filter(None, (settings.model, settings.teacher)):
        if Path(model).resolve() in [checkpoint.resolve() for checkpoint in checkpoints]:
            raise ValueError(f"{model} is a checkpoint of the output, which this run would delete; choose another")
    holds_run = latest_record_file(output) is not None  # Then `_earlier_run` says which flag is needed.
    names = [*_WRITTEN, *(checkpoint.name for checkpoint in checkpoints)]
    inputs = filter(None, (settings.data, settings.unlabelled))
    return output_folder(output, options.overwrite or holds_run, names, inputs)


def _earlier_run(output: Path, options: Options) -> Record | None:
    file = latest_record_file(output)
    if file and options.resume:
        return read_record(file)
    if file and not options.overwrite:
        raise FileExistsError(f"{output} holds a run; pass --resume to continue it, or --overwrite to replace it")
    return None


def _job(inputs: Inputs, settings: Settings, output: Path, options: Options, device: torch.device) -> Job:
    set_seed(settings.seed)
    model = build_model(settings, inputs.data, options.allow_pickle)
    teacher = Teacher.load(settings.teacher, options.allow_pickle) if settings.teacher else None
    recipe = settings.recipe or Recipe()
    return Job(model, inputs.data, recipe, settings.seed, teacher, inputs.unlabelled, output, options, device)


def _carry_out(job: Job, settings: Settings, record: Record, processes: PartialState, is_new: bool) -> dict[str, Any]:
    method = get_method(settings.method)
    processes.wait_for_everyone()  # All have seen the folder as it was.
    if processes.is_main_process and is_new:
        _begin(job.output, record, writes_checkpoints=method.follows_schedule)
    processes.wait_for_everyone()
    if not (processes.is_main_process or method.follows_schedule):
        return {}
    fitted = method.fit(job)
    if not processes.is_main_process:
        return {}
    used = job.recipe.in_effect(method.follows_schedule, with_teacher=job.teacher is not None)
    return _finish(job, fitted, record, used)


def _begin(output: Path, record: Record, writes_checkpoints: bool) -> None:
    """An earlier model keeps its own run.json until it is replaced."""
    for stale in list_checkpoints(output) if writes_checkpoints else ():
        remove(stale)
    holds_model = (output / "config.json").exists() or (output / NEXT_RUN_FILE).exists()
    with staged_file(output / (NEXT_RUN_FILE if holds_model else RUN_FILE)) as draft:
        write_record(draft, record)


def _finish(job: Job, fitted: Fitted, record: Record, used_settings: dict[str, Any]) -> dict[str, Any]:
    data, output = job.data, job.output
    targets = data.splits["validation"].targets(data.classes, data.task)
    temperature, _ = fit_temperature(fitted.logits, targets, data.task)
    _divide_logits(fitted.model, temperature)
    scorecard = Scorecard(data.classes, data.task)
    scorecard.add(fitted.logits / temperature, torch.from_numpy(targets))
    results = scorecard.summary() | {
        "model": record["settings"]["model"],
        "method": record["settings"]["method"],
        "temperature": temperature,
        "output": str(output),
        "skipped": list(record["skipped"]),
    }
    if job.teacher is not None and job.teacher.accuracy is not None:
        results["teacher_accuracy"] = job.teacher.accuracy

    best = [Path(fitted.best_checkpoint).name] if fitted.best_checkpoint else []
    with OutputFolder(output).replacing(keep=best) as draft:
        fitted.model.save_pretrained(draft)
        charts.confusion(scorecard).savefig(draft / CONFUSION_CHART)
        if fitted.history:
            charts.learning_curves(fitted.history).savefig(draft / CURVES_CHART)
        write_card(draft, output.resolve().name, fitted.model, data, record, results, used_settings)
        write_record(draft / RUN_FILE, record | {"results": results})
    return results


def _divide_logits(model: Any, temperature: float) -> None:
    """In the heads' weights, so that every loader and export gets calibrated scores."""
    for head in model.heads:
        for parameter in getattr(head, "out", head).parameters():
            parameter.data = parameter.data / temperature


def _push(output: Path, options: Options) -> dict[str, str]:
    if not options.push_to_hub:
        return {}
    try:
        return {"url": publishing.push(output, options.push_to_hub, options.private)}
    except OSError as error:
        raise OSError(f"{error}. The model is safe in {output}") from error
