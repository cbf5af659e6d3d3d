"""VitkitTrainer: transformers' Trainer with the DeiT recipe and a teacher."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.utils.data import DataLoader
from transformers import EvalPrediction, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput

from ...architecture import ProblemType
from ...data.splits import has_label
from ...formats.importing import convert_preprocessing
from ...formats.registration import ViTForImageClassification
from ...heads.tasks import Classification, classification_if_any
from ...image_processing import VitkitImageProcessor
from ...inference.engines import EngineOutputs
from ...inference.engines.function import FunctionEngine
from ...inference.memory import MemoryGuard
from ...modeling import task_loss
from .. import mirroring
from ..objective import class_weights, label_rows, training_loss
from ..recipe import Recipe, get_recipe
from ..teacher import Labelled, Teacher
from .batches import Batch, TrainingBatches
from .callbacks import AveragedWeights, EarlyStopping, FiniteLoss, Position
from .evaluation import EvaluationBatches, RunningScores
from .examples import CACHE_BYTES, Examples, Images, Preprocessed, is_preprocessed
from .normalisation import processor_behind
from .optimiser import MovingAverage, MuonAdamW, decays, parameter_groups, without_idle_weights
from .private_api import AtomicTrainer
from .targets import labelled_images, with_unlabelled

_ROWS_THAT_TELL_THE_TASK = 64


class VitkitTrainer(AtomicTrainer):
    """Takes Trainer's arguments, and:

    teacher: a Hub id, a folder, an `nn.Module` or a `Teacher`. A student without the distillation token gains one.
    recipe: a name, a dict of settings or a JSON file; by default "fine-tune" for a loaded model, "quick" for a new one.
    unlabelled: a folder or a list of images, which the teacher labels.
    cache_bytes: decoded training images are kept if they all fit in this much; validation images in a quarter more.

    Datasets hold images and labels, or `pixel_values` and `labels`, which are mixed and erased but not otherwise
    augmented. `args` set the schedule; without them the recipe does.

        trainer = VitkitTrainer(model, args, train_dataset=pairs, teacher="microsoft/resnet-50", recipe="deit")
        trainer.train()
    """

    control: Any
    optimizer: Any
    processing_class: VitkitImageProcessor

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
        self._classifier = classifier = _classifier_in(model)
        if recipe is None:  # Unless it is asked for, early stopping would be a surprise.
            recipe = replace(get_recipe("fine-tune" if classifier.name_or_path else "quick"), patience=0)
        self.recipe = get_recipe(recipe)
        args = _arguments_for(self.recipe, args)
        if args.label_smoothing_factor:
            self.recipe = replace(self.recipe, label_smoothing=args.label_smoothing_factor)
        if self.recipe.drop_path and not classifier.config.drop_path_rate:
            classifier.vit.set_drop_path(self.recipe.drop_path)
        if teacher is not None and classifier.config.use_cls_token and not classifier.config.has_two_heads:
            if classifier is not model or any(kwargs.get("optimizers", ())):
                raise ValueError("call model.add_distillation_head() before making an optimiser or adapters for it")
            classifier.add_distillation_head()
        classifier.image_processor = _our_processor(processing_class, classifier)
        super().__init__(model, args, data_collator, None, eval_dataset, classifier.image_processor, **kwargs)
        self.train_dataset = train_dataset  # Trainer would demand max_steps for a stream; we count its rows.

        self._own_collator = data_collator
        self._unlabelled = unlabelled
        self._cache_bytes = cache_bytes
        self._last_read: dict[bool, tuple[Any, Examples]] = {}  # for training and not: a dataset, and its examples
        self._class_weights: Tensor | None = None
        self._update: list[Batch] = []  # the batches of the update under way
        self._memory = MemoryGuard(may_retry=args.world_size == 1)  # Other processes would be left waiting.
        self._add_callbacks()
        self.teacher = _as_teacher(teacher)
        if self.teacher is not None:
            self._prepare_teacher(self.teacher)
        if self.recipe.flip == "auto":  # Now, since a checkpoint's weights might decide otherwise.
            self.recipe = replace(self.recipe, flip=self._may_mirror())

    def _add_callbacks(self) -> None:
        self._position = Position()
        self._average = AveragedWeights(self, self.recipe.ema)
        self._finite = FiniteLoss(self)
        if self.recipe.patience:
            self.add_callback(EarlyStopping(self.recipe.patience))
        for callback in self._position, self._average, self._finite:
            self.add_callback(callback)

    def _prepare_teacher(self, teacher: Teacher) -> None:
        if self.task is None:
            raise ValueError("a teacher needs classes to teach; drop it for regression")
        train = None if self.train_dataset is None else self._examples(self.train_dataset, training=True)
        if isinstance(train, Preprocessed) and teacher.processor is not None:
            self.processing_class = processor_behind(train.first_pixels(16), self.processing_class)
            self._classifier.image_processor = self.processing_class
        has_one_validation_set = self.eval_dataset is not None and not isinstance(self.eval_dataset, dict)
        held_out = self._examples(self.eval_dataset) if has_one_validation_set else None
        classes = self._classifier.config.labels
        teacher.prepare(
            self.processing_class, classes, self.args.device, _labelled(train), _labelled(held_out), self.task
        )

    def _may_mirror(self) -> bool:
        train = None if self.train_dataset is None else _labelled(self._examples(self.train_dataset, training=True))
        if train is None:
            return False
        encode = mirroring.by_model(self._classifier, self.args.device)
        return mirroring.is_harmless(*train, self._classifier.config.labels, self.task, encode)

    @property
    def task(self) -> Classification | None:
        """None for regression."""
        return classification_if_any(self._classifier.config)

    # Data

    def _examples(self, dataset: Any, training: bool = False) -> Examples:
        if training not in self._last_read or self._last_read[training][0] is not dataset:
            examples = self._read(dataset, training)
            self._last_read[training] = dataset, examples
            if self._classifier.config.problem_type is None:
                # Now, since mixing would make multi-hot labels look like soft ones.
                labels = examples.labels(_ROWS_THAT_TELL_THE_TASK)
                if labels is not None:
                    self._classifier.decide_task(torch.from_numpy(_without_blank_rows(labels)))
        return self._last_read[training][1]

    def _read(self, dataset: Any, training: bool) -> Examples:
        unlabelled = self._unlabelled if training else None
        if self._own_collator is not None or is_preprocessed(dataset):
            if unlabelled is not None:
                raise ValueError("`unlabelled` needs a training set of images; give preprocessed rows the label -1")
            return Preprocessed.of(dataset, self._own_collator)
        split, targets = labelled_images(dataset, self._classifier.config)
        if training and targets is None:
            targets = np.full(len(split), -1)
        if unlabelled is not None and targets is not None:
            split, targets = with_unlabelled(split, targets, unlabelled)
        may_lack_labels = self.task is None or (training and self.teacher is not None)
        if targets is not None and not may_lack_labels and not has_label(targets).all():
            row = int(has_label(targets).argmin())
            raise ValueError(f"{split.describe(row)} has no label; label it, or in training pass a teacher who will")
        cache_bytes = self._cache_bytes if training else self._cache_bytes // 4
        return Images(split, targets, self.processing_class, cache_bytes, for_crops=training and self.recipe.crop < 1)

    def get_train_dataloader(self) -> DataLoader[Any]:
        if self.train_dataset is None:
            raise ValueError("there is nothing to train on; pass train_dataset")
        args, config = self.args, self._classifier.config
        examples = self._examples(self.train_dataset, training=True)
        labels = examples.labels() if self.recipe.balance_classes else None
        if labels is not None and self.task is not None:
            self._class_weights = class_weights(labels, config.num_labels, self.task).to(args.device)
        self._position.batches = TrainingBatches(
            examples,
            self.recipe,
            config,
            self.processing_class,
            seed=args.seed if args.data_seed is None else args.data_seed,
            batch_size=self.device_batch_size,
            accumulation=args.gradient_accumulation_steps,
            rank=args.process_index,
            processes=args.world_size,
            device=args.device,
        )
        workers = args.dataloader_num_workers if isinstance(examples, Preprocessed) else 0
        # Its own generator, so that starting an epoch leaves the global random state, which dropout uses, alone.
        generator = torch.Generator().manual_seed(args.seed)
        return DataLoader(self._position.batches, None, num_workers=workers, collate_fn=dict, generator=generator)

    def num_examples(self, dataloader: Any) -> int:
        return len(self._position.batches.examples.split)

    # One step

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        if "batch" not in inputs:
            return self._finite.note(super().training_step(model, inputs, num_items_in_batch))
        if inputs["batch"].starts_update:
            self._update.clear()
        self._update.append(inputs["batch"])
        attempted = False

        def step() -> Tensor:
            nonlocal attempted
            if attempted:  # Memory ran out and left gradients half summed, so the update starts again.
                model.zero_grad()
                for earlier in self._update[:-1]:
                    self._backpropagate(model, earlier)
            attempted = True
            return self._backpropagate(model, self._update[-1])

        return self._finite.note(self._memory.run(step, self.device_batch_size))

    def _backpropagate(self, model: nn.Module, batch: Batch) -> Tensor:
        model.train()
        inputs = self._position.batches.inputs(batch)
        size = len(inputs["labels"])
        total = torch.zeros((), device=self.args.device)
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
        pixels = inputs["pixel_values"]
        with self.accelerator.autocast():
            taught = None if self.teacher is None else self.teacher(pixels)
        outputs = model(pixel_values=pixels, drop_path_noise=inputs.get("drop_path_noise"), return_dict=True)
        loss = self._loss(outputs, inputs["labels"], inputs.get("labelled"), taught)
        return (loss, outputs) if return_outputs else loss

    def _loss(self, outputs: Any, labels: Tensor, labelled: Tensor | None, taught: Tensor | None) -> Tensor:
        if self.compute_loss_func is not None:
            return self.compute_loss_func(outputs, labels, num_items_in_batch=None)
        config = self._classifier.config
        has_two = outputs.distillation_logits is not None
        heads = (outputs.cls_logits, outputs.distillation_logits) if has_two else (outputs.logits, None)
        if self.task is None:
            return torch.stack(
                [task_loss(head, labels, ProblemType.REGRESSION) for head in heads if head is not None]
            ).mean()
        if labelled is None:
            labels, labelled = label_rows(labels, config.num_labels, self.task)
        return training_loss(heads, labels, labelled, taught, self.recipe, self._class_weights, self.task)

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return 0  # Trainer's estimate is for text models, and counts the parameters anew at each step.

    # The optimiser

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        return [name for name, _ in model.named_parameters() if decays(name)]

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None:
            args, model = self.args, model or self.model
            kind, options = self.optimizer_cls_and_kwargs or self.get_optimizer_cls_and_kwargs(args, model)
            if self.recipe.muon:
                if kind is not torch.optim.AdamW or args.fp16 or self.is_fsdp_enabled:
                    raise ValueError("the muon setting needs AdamW beside it, and neither fp16 nor FSDP; switch it off")
                kind = MuonAdamW
            layers, rate = self._classifier.config.num_hidden_layers, options.get("lr", args.learning_rate)
            self.optimizer = kind(parameter_groups(model, layers, rate, args.weight_decay, self.recipe), **options)
            self.optimizer.register_load_state_dict_pre_hook(without_idle_weights)
        return self.optimizer

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        """Trainer's last call before it loads a checkpoint's optimiser, where FSDP restores only state that exists."""
        resumes = self.state.global_step > 0
        if resumes and self.recipe.ema and self.is_fsdp_enabled:
            get_optimizer_state_dict(self.model, self.optimizer)  # Makes the optimiser's own.
            average = MovingAverage(self.optimizer)
            average.start(average.weights)
        return super().create_scheduler(*args, **kwargs)

    def before_weights_are_kept(self) -> None:
        self._average.hold(True)
        self._finite.check(with_weights=True)

    # Evaluation

    def get_eval_dataloader(self, eval_dataset: Any = None) -> EvaluationBatches:
        dataset = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        dataset = self.eval_dataset if dataset is None else dataset
        if dataset is None:
            raise ValueError("there is nothing to evaluate on; pass eval_dataset")
        if self._examples(dataset).labels(1) is None and isinstance(self._examples(dataset), Images):
            raise ValueError("the evaluation images have no labels; add a 'label' column, or call predict")
        return self._evaluation_batches(dataset, keep_logits=self.compute_metrics is not None)

    def get_test_dataloader(self, test_dataset: Any) -> EvaluationBatches:
        return self._evaluation_batches(test_dataset, keep_logits=True)

    def _evaluation_batches(self, dataset: Any, keep_logits: bool) -> EvaluationBatches:
        args, examples = self.args, self._examples(dataset)
        return EvaluationBatches(examples, args.eval_batch_size, args.process_index, args.world_size, keep_logits)

    def evaluation_loop(
        self, dataloader: EvaluationBatches, description: str, *_: Any, metric_key_prefix: str = "eval", **__: Any
    ) -> EvalLoopOutput:
        if self.is_in_train:
            self.before_weights_are_kept()
        self.callback_handler.eval_dataloader = dataloader
        evaluation = self._evaluate_batches(dataloader)
        logits, labels, metrics = evaluation.logits, evaluation.labels, evaluation.metrics()
        if self.compute_metrics is not None and labels is not None:
            last_batch = {"compute_result": True} if self.args.batch_eval_metrics else {}
            metrics |= self.compute_metrics(EvalPrediction(logits, labels), **last_batch)
        prefix = f"{metric_key_prefix}_"
        metrics = {prefix + name.removeprefix(prefix): value for name, value in metrics.items()}
        return EvalLoopOutput(logits, labels, metrics, evaluation.count)

    def _evaluate_batches(self, batches: EvaluationBatches) -> RunningScores:
        model, device = self.model.eval(), self.args.device

        def logits_of(pixels: Tensor) -> EngineOutputs:
            with self.accelerator.autocast():
                return EngineOutputs.of_tensors(logits=model(pixel_values=pixels, return_dict=True).logits)

        def from_all_processes(rows: Tensor, size: int) -> Tensor:
            return self.accelerator.gather(rows.to(device))[:size].cpu()

        engine = FunctionEngine(logits_of, self.processing_class, device, self._memory)
        evaluation = RunningScores(self._classifier.config, batches.keep_logits)
        for loaded, size in batches:
            logits = from_all_processes(torch.from_numpy(engine(loaded.pixels).logits), size)
            evaluation.add(logits, None if loaded.labels is None else from_all_processes(loaded.labels, size))
            self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        return evaluation


def _classifier_in(model: Any) -> ViTForImageClassification:
    """The model itself, or the one that PEFT has wrapped."""
    classifier = model.get_base_model() if hasattr(model, "get_base_model") else model
    model_type = getattr(getattr(classifier, "config", None), "model_type", None)
    if model_type != "vitkit" or not hasattr(classifier, "decide_task"):
        raise TypeError("model must be vitkit's ViTForImageClassification; load yours with its from_pretrained")
    return classifier


def _arguments_for(recipe: Recipe, args: TrainingArguments | None) -> TrainingArguments:
    args = args or TrainingArguments(per_device_train_batch_size=recipe.batch_size, **recipe.schedule())
    args.ignore_data_skip = False  # Our batches skip what was trained on without loading it.
    args.logging_nan_inf_filter = False  # Trainer would log a NaN loss as an ordinary one.
    if recipe.patience and args.metric_for_best_model is None:
        args.metric_for_best_model, args.greater_is_better = "score", True
    return args


def _our_processor(given: Any, model: ViTForImageClassification) -> VitkitImageProcessor:
    if given is None:
        return model.image_processor
    if isinstance(given, VitkitImageProcessor):
        return given
    settings = given.to_dict()
    if settings["image_processor_type"] != VitkitImageProcessor.__name__:
        settings = convert_preprocessing(settings, model.config.to_dict())
    return VitkitImageProcessor.from_dict(settings)


def _as_teacher(teacher: str | Path | nn.Module | Teacher | None) -> Teacher | None:
    if isinstance(teacher, str | Path):
        return Teacher.load(teacher)
    return Teacher(teacher) if isinstance(teacher, nn.Module) else teacher


def _labelled(examples: Examples | None) -> Labelled | None:
    if isinstance(examples, Images) and examples.targets is not None:
        return Labelled(examples.split, examples.targets)
    return None


def _without_blank_rows(labels: np.ndarray) -> np.ndarray:
    """Rows of -1 are the teacher's to label, and say nothing of the task."""
    return labels[(labels[:, 0] != -1) | ~np.isin(labels, (-1, 0)).all(1)] if labels.ndim == 2 else labels
