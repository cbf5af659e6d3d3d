"""VitkitTrainer: transformers' Trainer with the DeiT recipe and a teacher."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import FSDPModule
from torch.utils.data import DataLoader
from transformers import TrainerCallback, TrainingArguments

from ...data.sources import load_unlabelled
from ...data.splits import Split
from ...formats.importing import convert_preprocessing
from ...formats.registration import ViTForImageClassification
from ...image_processing import VitkitImageProcessor
from ...losses import task_loss
from ..recipe import Recipe, get_recipe
from ..teacher import Labelled, Teacher
from .batches import Feed, label_rows
from .checkpointing import AtomicTrainer
from .evaluation import EvaluatingTrainer
from .examples import (
    CACHE_BYTES,
    Examples,
    Images,
    Preprocessed,
    collate_tensors,
    is_preprocessed,
    labelled_images,
    rows_of,
)
from .objective import class_weights, training_loss
from .optimiser import MovingAverage, MuonAdamW, decays, parameter_groups


class VitkitTrainer(AtomicTrainer, EvaluatingTrainer):
    """Takes Trainer's arguments, and:

    teacher: a Hub id, a folder, an `nn.Module` or a `Teacher`. A student without the distillation token gains one.
    recipe: a name, a dict of settings or a JSON file; by default "fine-tune" for a loaded model, "quick" for a new one.
    unlabelled: a folder or a list of images, which the teacher labels.
    cache_bytes: decoded training images are kept if they all fit in this much; validation images in a quarter more.

    Datasets hold images and labels, or `pixel_values` and `labels`, which are mixed and erased but not otherwise
    augmented. `args` set the schedule; without them the recipe does.
    """

    def __init__(
        self,
        model: Any = None,
        args: TrainingArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        teacher: str | Path | nn.Module | Teacher | None = None,
        recipe: Recipe | str | Path | dict[str, Any] | None = None,
        unlabelled: Any = None,
        cache_bytes: int = CACHE_BYTES,
        **kwargs: Any,
    ) -> None:
        core = model.get_base_model() if hasattr(model, "get_base_model") else model
        if getattr(getattr(core, "config", None), "model_type", None) != "vitkit" or not hasattr(core, "heads"):
            raise TypeError("model must be vitkit's ViTForImageClassification; load yours with its from_pretrained")
        if recipe is None:  # Unless it is asked for, early stopping would be a surprise.
            recipe = replace(get_recipe("fine-tune" if core.name_or_path else "quick"), patience=0)
        self.recipe = recipe = get_recipe(recipe)
        args = args or TrainingArguments(per_device_train_batch_size=recipe.batch_size, **recipe.schedule())
        if args.label_smoothing_factor:
            self.recipe = replace(recipe, label_smoothing=args.label_smoothing_factor)
        # The feed skips data itself; and by default Trainer would log a NaN loss as an ordinary one.
        args.ignore_data_skip = args.logging_nan_inf_filter = False
        if recipe.patience and args.metric_for_best_model is None:
            args.metric_for_best_model, args.greater_is_better = "score", True
        if recipe.drop_path and not core.config.drop_path_rate:
            core.vit.set_drop_path(recipe.drop_path)
        if teacher is not None and not core.config.has_two_heads:
            if core is not model or any(kwargs.get("optimizers", ())):
                raise ValueError("call model.add_distillation_head() before making an optimiser or adapters for it")
            core.add_distillation_head()
        core.image_processor = processor = _our_processor(processing_class, core)
        super().__init__(model, args, data_collator, None, eval_dataset, processor, **kwargs)
        self.train_dataset = train_dataset  # Trainer would demand max_steps for a stream; we count its rows.
        self.add_callback(_Hooks(self))

        self._cache_bytes, self._collates, self._unlabelled = cache_bytes, data_collator is not None, unlabelled
        self._known: dict[bool, tuple[Any, Examples]] = {}
        self._weights: Tensor | None = None
        self._update: list[Any] = []  # the batches of the update under way
        self._averaged = False  # whether the model now holds the moving average, and the optimiser the weights
        if isinstance(teacher, str | Path):
            teacher = Teacher.load(teacher)
        self.teacher = Teacher(teacher) if isinstance(teacher, nn.Module) else teacher
        if self.teacher is not None:
            if self._is_regression:
                raise ValueError("a teacher needs classes to teach; drop it for regression")
            train, held_out = self._labelled(train_dataset, True), self._labelled(eval_dataset, False)
            self.teacher.prepare(processor, core.config.labels, args.device, train, held_out)

    @property
    def _is_regression(self) -> bool:
        return bool(self.model.config.problem_type == "regression" or self.model.config.num_labels == 1)

    # Data

    def _examples(self, dataset: Any, training: bool = False) -> Examples:
        if training not in self._known or self._known[training][0] is not dataset:
            self._known[training] = dataset, self._read(dataset, training)
        return self._known[training][1]

    def _read(self, dataset: Any, training: bool) -> Examples:
        extra = self._unlabelled if training else None
        if self._collates or is_preprocessed(dataset):
            if extra is not None:
                raise ValueError("`unlabelled` needs a training set of images; give preprocessed rows the label -1")
            return Preprocessed(rows_of(dataset), self.data_collator if self._collates else collate_tensors)
        split, targets = labelled_images(dataset, self.model.config)
        if extra is not None:
            extra = load_unlabelled(extra) if isinstance(extra, str | Path) else extra
            split += extra if isinstance(extra, Split) else rows_of(extra)
            targets = np.concatenate(
                [targets, np.full((len(split) - len(targets), *targets.shape[1:]), -1, targets.dtype)]
            )
        if not self._is_regression and targets.min() < 0 and not (training and self.teacher):
            row = int(targets.reshape(len(split), -1).min(1).argmin())
            raise ValueError(f"{split.describe(row)} has no label; label it, or in training pass a teacher who will")
        budget = self._cache_bytes if training else self._cache_bytes // 4
        return Images(split, targets, self.processing_class, budget, for_crops=training and self.recipe.crop < 1)

    def _labelled(self, dataset: Any, training: bool) -> Labelled | None:
        examples = None if dataset is None or isinstance(dataset, dict) else self._examples(dataset, training)
        return (
            (examples.split, examples.targets)
            if isinstance(examples, Images) and examples.targets is not None
            else None
        )

    def get_train_dataloader(self) -> DataLoader[Any]:
        if self.train_dataset is None:
            raise ValueError("there is nothing to train on; pass train_dataset")
        args, config, examples = self.args, self.model.config, self._examples(self.train_dataset, training=True)
        if self.recipe.balance_classes or (config.problem_type is None and not self._is_regression):
            labels = examples.all_labels(None if self.recipe.balance_classes else 64)
            # This notes multi-hot labels in the config, before mixing makes them look like soft ones.
            task_loss(
                torch.zeros(len(labels[:64]), config.num_labels), torch.from_numpy(labels[:64]).clamp(min=0), config
            )
            if self.recipe.balance_classes:
                multi_label = config.problem_type == "multi_label_classification"
                self._weights = class_weights(labels, config.num_labels, multi_label).to(args.device)
        self._feed = Feed(
            examples,
            self.recipe,
            config,
            self.processing_class,
            seed=args.seed if args.data_seed is None else args.data_seed,
            batch_size=self._train_batch_size,
            accumulation=args.gradient_accumulation_steps,
            rank=args.process_index,
            processes=args.world_size,
            device=args.device,
        )
        workers = args.dataloader_num_workers if isinstance(examples, Preprocessed) else 0
        # Its own generator, so that starting an epoch leaves the global random state, which dropout uses, alone.
        return DataLoader(
            self._feed, None, num_workers=workers, collate_fn=dict, generator=torch.Generator().manual_seed(args.seed)
        )

    def num_examples(self, dataloader: Any) -> int:
        return len(self._feed.examples.split)

    # One step

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        if "batch" not in inputs:
            return super().training_step(model, inputs, num_items_in_batch)
        self._update.append(inputs["batch"])
        attempted = False

        def step() -> Tensor:
            nonlocal attempted
            if attempted:  # Memory ran out and left gradients half summed, so the update starts again.
                model.zero_grad()
            batches, attempted = self._update if attempted else self._update[-1:], True
            return [self._backpropagate(model, self._feed.inputs(batch)) for batch in batches][-1]

        return self._memory.run(step, self._train_batch_size)

    def _backpropagate(self, model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        model.train()
        size, total = len(inputs["labels"]), torch.zeros((), device=self.args.device)
        for parts in zip(*(value.chunk(self._memory.pieces) for value in inputs.values()), strict=True):
            with self.compute_loss_context_manager():
                loss = self.compute_loss(model, dict(zip(inputs, parts, strict=True)))
            loss = loss * (len(parts[0]) / size / self.current_gradient_accumulation_steps)
            self.accelerator.backward(loss)
            total += loss.detach()
        return total

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        config, pixels, labels = self.model.config, inputs["pixel_values"], inputs["labels"]
        with self.accelerator.autocast():
            taught = None if self.teacher is None else self.teacher(pixels)
        outputs = model(pixel_values=pixels, drop_path_noise=inputs.get("drop_path_noise"), return_dict=True)
        heads = (outputs.cls_logits, outputs.distillation_logits) if config.has_two_heads else (outputs.logits, None)
        if self.compute_loss_func is not None:
            loss = self.compute_loss_func(outputs, labels, num_items_in_batch=None)
        elif self._is_regression:
            loss = torch.stack([task_loss(head, labels, config) for head in heads if head is not None]).mean()
        else:
            rows, known = (
                (labels, inputs["labelled"]) if "labelled" in inputs else label_rows(labels, config.num_labels)
            )
            multi_label = config.problem_type == "multi_label_classification"
            loss = training_loss(heads, rows, known, taught, self.recipe, self._weights, multi_label)
        return (loss, outputs) if return_outputs else loss

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return 0  # Trainer's estimate is for text models, and counts the parameters anew at each step.

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        return [name for name, _ in model.named_parameters() if decays(name)]

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None:  # type: ignore[has-type]
            args, model = self.args, model or self.model
            kind, options = self.optimizer_cls_and_kwargs or self.get_optimizer_cls_and_kwargs(args, model)
            if self.recipe.muon:
                if kind is not torch.optim.AdamW or args.fp16 or self.is_fsdp_enabled:
                    raise ValueError("the muon setting needs AdamW beside it, and neither fp16 nor FSDP; switch it off")
                kind = MuonAdamW
            layers, rate = self.model.config.num_hidden_layers, options.get("lr", args.learning_rate)
            self.optimizer = kind(parameter_groups(model, layers, rate, args.weight_decay, self.recipe), **options)
        return self.optimizer

    # Between steps

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        state = self.state
        self._feed.step = state.global_step
        # Early stopping reads only the saved state, so that it holds for a resumed run too.
        scores = [entry for entry in state.log_history if "eval_score" in entry]
        best = max(range(len(scores)), key=lambda i: scores[i]["eval_score"], default=0)
        if self.recipe.patience and len(scores) - 1 - best >= self.recipe.patience:
            self.control.should_training_stop = True
        else:
            super()._run_epoch(*args, **kwargs)

    def _maybe_log_save_evaluate(self, tr_loss: Tensor, *args: Any, **kwargs: Any) -> None:
        control, step = self.control, self.state.global_step
        keeps = control.should_save or control.should_evaluate or control.should_training_stop
        # Looking makes a GPU wait, so there it is done only now and then, and before anything is kept.
        if keeps or step % 32 == 0 or (tr_loss.is_cpu and self.args.world_size == 1):
            sums = [p.detach().sum() for p in self.model.parameters()] if keeps else []
            total = tr_loss + sum(getattr(part, "to_local", part.float)() for part in sums)
            if not self.accelerator.reduce(total).isfinite():
                raise FloatingPointError(
                    f"the loss became non-finite (NaN or infinite) by step {step}, so nothing more was saved; "
                    f"any checkpoint in {self.args.output_dir} is still good. Lower the learning rate"
                )
        with self._average_in_place(control.should_save or control.should_evaluate):
            super()._maybe_log_save_evaluate(tr_loss, *args, **kwargs)

    @contextmanager
    def _average_in_place(self, needed: bool) -> Iterator[None]:
        """Evaluation and checkpoints see the moving average; the weights wait in the optimiser's state."""
        self._hold_average(needed)
        yield
        self._hold_average(False)

    def _hold_average(self, averaged: bool) -> None:
        if self.recipe.ema and averaged != self._averaged:
            for module in self.model.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()
            MovingAverage(self.optimizer).swap()
            self._averaged = averaged

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint and self.recipe.ema and self.is_fsdp_enabled:  # FSDP restores only state that exists already.
            get_optimizer_state_dict(self.model, self.optimizer)  # Makes the optimiser's own.
            average = MovingAverage(self.optimizer)
            average.start(average.weights)
        super()._load_optimizer_and_scheduler(checkpoint)
        self._averaged = checkpoint is not None

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._hold_average(True)
        return super()._finalize_training(*args, **kwargs)


class _Hooks(TrainerCallback):
    def __init__(self, trainer: VitkitTrainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.trainer._hold_average(False)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.trainer._update.clear()

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        trainer = self.trainer
        if trainer.recipe.ema and not trainer.accelerator.optimizer_step_was_skipped:
            MovingAverage(trainer.optimizer).update(trainer.recipe.ema, trainer.state.global_step)


def _our_processor(given: Any, model: ViTForImageClassification) -> VitkitImageProcessor:
    if given is None:
        return model.image_processor
    settings = given.to_dict()
    if settings["image_processor_type"] != VitkitImageProcessor.__name__:
        settings = convert_preprocessing(settings, model.config.to_dict())
    return given if isinstance(given, VitkitImageProcessor) else VitkitImageProcessor.from_dict(settings)
