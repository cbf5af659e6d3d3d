"""A whole run: from DATA to a model folder that is ready for the Hub."""

import logging
import os
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from torch import Tensor
from transformers import PrinterCallback, TrainingArguments, set_seed

from ..data.audit import audit, fingerprint, require_readable
from ..data.holdout import hold_out
from ..data.sources import load_data, load_unlabelled
from ..data.splits import LabelledData, Split
from ..evaluation import charts
from ..evaluation.metrics import Tally
from ..hub import publishing
from ..hub.card import write_card
from ..machine import pick_device
from ..modeling import ViTForImageClassification
from ..outputs import remove, require_vacant, staged_model
from ..text import some
from .heads import encode, fit_head, fit_temperature
from .loop.checkpointing import last_whole_checkpoint, list_checkpoints
from .loop.examples import CACHE_BYTES
from .loop.progress import Progress
from .loop.trainer import VitkitTrainer
from .plan import build_model, device_batch, plan, with_lora
from .recipe import Recipe
from .settings import RUN_FILE, Settings, new_record, read_run, require_same_run, write_run
from .teacher import Teacher

logger = logging.getLogger("vitkit")
_COMPILE_FROM = 1_000_000  # images seen in a run; fewer do not repay a minute or two of compilation


@dataclass(frozen=True)
class Options:
    """How a run is carried out. None of this changes its weights beyond rounding."""

    resume: bool = False
    overwrite: bool = False
    push_to_hub: str | None = None
    private: bool = False
    device: str | None = None
    device_batch_size: int | None = None
    cache_bytes: int = CACHE_BYTES
    report_to: list[str] = field(default_factory=list)
    compile: bool | None = None
    allow_pickle: bool = False


def train(settings: Settings, output: Path, options: Options, changes: dict[str, Any] | None = None) -> dict[str, Any]:
    """Train, calibrate, save and perhaps push; return the validation scores. `changes` alter the recipe."""
    device = pick_device(options.device)
    if device.index:  # Trainer always takes the first.
        raise ValueError(f"train cannot use --device {device}; set CUDA_VISIBLE_DEVICES={device.index} instead")
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"  # It would leave the teacher empty in all processes but one.
    processes = PartialState(cpu=device.type == "cpu")
    device = processes.device if processes.num_processes > 1 else device
    earlier = _earlier_run(output, options)
    if options.push_to_hub and processes.is_main_process:
        publishing.prepare_repo(options.push_to_hub, options.private)
    data, unlabelled, facts, skipped = _read_data(settings)
    settings = plan(settings, changes or {}, len(data.splits["train"]), device)
    record = new_record(settings, facts, skipped)
    if earlier:
        require_same_run(output, earlier, record)

    if earlier and "results" in earlier and (output / "config.json").exists():
        logger.info(f"{output} is already finished")
        results = earlier["results"]
    else:
        set_seed(settings.seed)
        model = build_model(settings, data, options.allow_pickle)
        teacher = Teacher.load(settings.teacher, options.allow_pickle) if settings.teacher else None
        processes.wait_for_everyone()  # All have seen the folder as it was.
        if processes.is_main_process and not earlier:
            for stale in list_checkpoints(output):
                remove(stale)
            write_run(output, record)
        processes.wait_for_everyone()
        if settings.method == "head":
            fitted = _fit_heads(model, data, settings, device) if processes.is_main_process else None
        else:
            fitted = _fine_tune(model, data, teacher, unlabelled, settings, output, options, device)
        if fitted is None or not processes.is_main_process:
            return {}
        results = _finish(fitted, data, record, output)
    if options.push_to_hub and processes.is_main_process:
        try:
            results = results | {"url": publishing.push(output, options.push_to_hub, options.private)}
        except OSError as error:
            raise OSError(f"{error}. The model is safe in {output}") from error
    return results if processes.is_main_process else {}


def _earlier_run(output: Path, options: Options) -> dict[str, Any] | None:
    if (output / RUN_FILE).is_file() and options.resume:
        return read_run(output / RUN_FILE)
    if (output / RUN_FILE).is_file() and not options.overwrite:
        raise FileExistsError(f"{output} holds a run; pass --resume to continue it, or --overwrite to replace it")
    require_vacant(output, options.overwrite)
    return None


def _read_data(settings: Settings) -> tuple[LabelledData, Split | None, dict[str, Any], dict[str, str]]:
    """Checked train and validation splits, unlabelled images, the facts that identify them, and what was skipped."""
    data = load_data(settings.data, settings.reading)
    if "train" not in data.splits:
        raise ValueError(f"{settings.data} has only a {some(data.splits)} split; add a train split")
    data.splits.pop("test", None)  # Training never looks at it.
    if settings.unlabelled:
        data.splits["unlabelled"] = load_unlabelled(settings.unlabelled)
    found = audit(data)
    require_readable(data, found, settings.skip_unreadable)
    for warning in found.warnings:
        logger.warning(warning)
    facts: dict[str, Any] = {}
    for name, split in data.splits.items():
        facts |= {f"{name}_images": len(split), f"{name}_fingerprint": fingerprint(split, found.digests[name])}
    unlabelled, classes = data.splits.pop("unlabelled", None), list(data.splits["train"].counts())
    if len(classes) < 2:
        raise ValueError(f"{settings.data} has one class, {some(classes)}; give the folder that holds two or more")
    if "validation" in data.splits:
        data.splits["validation"].targets(classes, data.multi_label)  # Names any label that train lacks.
    else:
        data.splits["train"], data.splits["validation"] = hold_out(
            data.splits["train"], found.digests["train"], settings.seed
        )
    sizes = " and ".join(f"{len(split)} {name}" for name, split in data.splits.items())
    made = "" if "validation_images" in facts else " (held out, stratified)"
    logger.info(f"{len(classes)} classes, {sizes} images{made}; {len(data.ignored)} other files ignored")
    return data, unlabelled, facts, found.unreadable


@dataclass
class _Fitted:
    model: ViTForImageClassification
    logits: Tensor  # on the validation split
    history: list[dict[str, float]] = field(default_factory=list)
    best_checkpoint: str | None = None
    teacher_accuracy: float | None = None


def _fit_heads(
    model: ViTForImageClassification, data: LabelledData, settings: Settings, device: torch.device
) -> _Fitted:
    model.to(device).eval()
    (train_x, train_y), (held_x, held_y) = (
        (
            encode(model.vit.features, split, model.image_processor, device, f"encoding {name}"),
            split.targets(data.classes, data.multi_label),
        )
        for name, split in data.splits.items()
    )
    balance = bool(settings.recipe and settings.recipe.balance_classes)
    for i, head in enumerate(model.cpu().heads):
        fitted = fit_head((train_x[:, i].to(device), train_y), (held_x[:, i], held_y), len(data.classes), balance)
        head.load_state_dict(fitted.state_dict())
    return _Fitted(model, torch.stack(model.head_logits(held_x)).mean(0).detach())


def _fine_tune(
    model: ViTForImageClassification,
    data: LabelledData,
    teacher: Teacher | None,
    unlabelled: Split | None,
    settings: Settings,
    output: Path,
    options: Options,
    device: torch.device,
) -> _Fitted:
    recipe, train_split = settings.recipe or Recipe(), data.splits["train"]
    args = _training_arguments(model, recipe, len(train_split), settings.seed, output, options, device)
    trainer = VitkitTrainer(
        with_lora(model) if settings.method == "lora" else model,
        args,
        train_dataset=train_split,
        eval_dataset=data.splits["validation"],
        teacher=teacher,
        recipe=recipe,
        unlabelled=unlabelled,
        cache_bytes=options.cache_bytes,
        callbacks=[progress := Progress()],
    )
    trainer.remove_callback(PrinterCallback)
    last = last_whole_checkpoint(output) if options.resume else None
    if options.resume:
        logger.info(f"resuming from {last or 'the start, as there is no checkpoint yet'}")
    if trainer.is_fsdp_enabled and (
        settings.method == "lora" or "FULL" not in str(trainer.accelerator.state.fsdp_plugin.state_dict_type)
    ):
        raise ValueError("FSDP needs --method full, and accelerate's --fsdp_state_dict_type FULL_STATE_DICT")
    with closing(progress):
        trainer.train(str(last) if last else None)
    logits = torch.from_numpy(trainer.predict(data.splits["validation"]).predictions)
    if trainer.is_fsdp_enabled:  # Its weights are spread over the processes; the checkpoint has them whole.
        model = ViTForImageClassification.from_pretrained(trainer.state.best_model_checkpoint)
    elif settings.method == "lora":
        model = trainer.model.merge_and_unload()
    state = trainer.state
    return _Fitted(model, logits, state.log_history, state.best_model_checkpoint, teacher.accuracy if teacher else None)


def _training_arguments(
    model: ViTForImageClassification,
    recipe: Recipe,
    images: int,
    seed: int,
    output: Path,
    options: Options,
    device: torch.device,
) -> TrainingArguments:
    processes = PartialState().num_processes
    if recipe.batch_size % processes:
        raise ValueError(f"{processes} processes cannot share a batch of {recipe.batch_size}; change --batch-size")
    size = device_batch(model.config, recipe.batch_size // processes, options.device_batch_size, device)
    cuda = device.type == "cuda"
    bf16 = cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    args = TrainingArguments(
        str(output),
        **recipe.schedule(),
        per_device_train_batch_size=size,
        per_device_eval_batch_size=size,
        gradient_accumulation_steps=recipe.batch_size // processes // size,
        seed=seed,
        use_cpu=device.type == "cpu",
        bf16=bf16,
        fp16=cuda and not bf16,
        torch_compile=cuda and images * recipe.epochs >= _COMPILE_FROM if options.compile is None else options.compile,
        optim="adamw_torch_fused",
        ddp_find_unused_parameters=False,
        eval_strategy="epoch",
        save_strategy="epoch",
        logging_strategy="epoch",
        save_total_limit=1,
        load_best_model_at_end=True,
        metric_for_best_model="score",
        greater_is_better=True,
        report_to=options.report_to,
        disable_tqdm=True,
    )
    args._n_gpu = min(args.n_gpu, 1)  # Several GPUs are for torchrun; Trainer would fall back on DataParallel.
    return args


def _finish(fitted: _Fitted, data: LabelledData, record: dict[str, Any], output: Path) -> dict[str, Any]:
    """Fold the temperature into the heads, so that every loader and export gets it; then save."""
    model, targets = fitted.model, data.splits["validation"].targets(data.classes, data.multi_label)
    temperature, _ = fit_temperature(fitted.logits, targets)
    for head in model.heads:
        for parameter in getattr(head, "out", head).parameters():
            parameter.data = parameter.data / temperature
    tally = Tally(data.classes)
    tally.add(fitted.logits / temperature, torch.from_numpy(targets))
    chosen = {name: record["settings"][name] for name in ("model", "method")}
    results = (
        tally.summary()
        | chosen
        | {"temperature": temperature, "output": str(output), "skipped": list(record["skipped"])}
    )
    if fitted.teacher_accuracy is not None:
        results["teacher_accuracy"] = fitted.teacher_accuracy

    with staged_model(output) as draft:
        model.save_pretrained(draft)
        charts.confusion(tally).savefig(draft / "confusion_matrix.png")
        if fitted.history:
            charts.learning_curves(fitted.history).savefig(draft / "learning_curves.png")
        write_card(draft, output.resolve().name, model, data, record, results)
    write_run(output, record | {"results": results})
    for checkpoint in list_checkpoints(output):
        if checkpoint.name != Path(fitted.best_checkpoint or "").name:
            remove(checkpoint)
    return results
