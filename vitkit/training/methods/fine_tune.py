"""Train every weight, with VitkitTrainer."""

import gc
import logging
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from transformers import PrinterCallback, TrainingArguments

from ...configuration import ViTConfig
from ...data.splits import Split
from ...features.probing import Probe, set_head
from ...modeling import ViTForImageClassification
from ...support.costs import BlockCosts
from ...support.machine import can_compile, fast_half_precision
from ..loop.callbacks import PreferLastEpoch
from ..loop.checkpoints import last_whole_checkpoint
from ..loop.private_api import unwrapped, use_one_gpu
from ..loop.progress import Progress
from ..loop.trainer import VitkitTrainer
from ..recipe import RECIPES, Recipe
from ..settings import Settings
from .base import Fitted, Job, Method, Start, head_data
from .closing import ClosingPhase
from .tuning import Responses, answers_of, calibrated, start_from_fitted_head, train_and_validation

_COMPILE_FROM = 1_000_000  # images seen in a run; fewer do not repay a minute or two of compilation
_CPU_ACTIVATION_BYTES = 2**29
_CPU_BF16_FROM_WIDTH = 384  # where a step was measured to take little over half the time
_EVERY_EPOCH = {  # Score it and save it, and end with the best.
    "eval_strategy": "epoch",
    "save_strategy": "epoch",
    "logging_strategy": "epoch",
    "save_total_limit": 1,
    "load_best_model_at_end": True,
    "metric_for_best_model": "score",
    "greater_is_better": True,
}
logger = logging.getLogger("vitkit")


class FineTune(Method):
    needs_pretrained_weights = False
    takes_teacher = True
    follows_schedule = True
    writes_checkpoints = True
    works_with_fsdp = True

    def model_options(self, settings: Settings) -> dict[str, Any]:
        return {"use_distillation_token": True, "use_distillation_head": True} if settings.teacher else {}

    def default_recipe(self, start: Start, device: torch.device) -> Recipe:
        if start is Start.DELICATE:
            return RECIPES["gentle"]
        if start is Start.PRETRAINED:
            # The head starts fitted, so it needs little boost, and the last blocks can bear a high rate.
            return RECIPES["fine-tune"].changed(learning_rate=4e-4, layer_decay=0.6, head_boost=2.0)
        return RECIPES["small-data" if device.type == "cuda" else "quick"]

    def prepare(self, job: Job, checkpoint: Path | None) -> Any:
        """The module to train, which `checkpoint` is about to be loaded into."""
        return job.model

    def restore(self, trained: Any) -> ViTForImageClassification:
        """The trained module as an ordinary model."""
        return trained

    def fit(self, job: Job) -> Fitted:
        train, validation = train_and_validation(job)
        holds_out, head_learns = "validation" not in job.data.splits, bool(job.recipe.head_boost)
        last_head = None
        if holds_out and not head_learns:  # It takes the place of a closing phase, and needs the backbone as it came.
            last_head = Probe.fit(job.encoder(), head_data(job, job.data.splits["train"])).head
        untuned_logits = start_from_fitted_head(job, train, validation)
        trainer = self._train(job, train, validation)
        logits = trainer.predict(validation).predictions
        state, recipe, is_main = trainer.state, trainer.recipe, trainer.is_world_process_zero()
        if trainer.is_fsdp_enabled:  # Its weights are spread over the processes; the checkpoint has them whole.
            tuned = model = ViTForImageClassification.from_pretrained(state.best_model_checkpoint)
        else:
            tuned, model = unwrapped(trainer), job.model
        del trainer
        gc.collect()  # The optimiser's state is twice the size of the weights.

        responses = Responses.of(model, train, validation, job.device) if is_main else None
        if holds_out and head_learns:
            epochs = sum("eval_score" in entry for entry in state.log_history)
            tuned = _close(job, tuned, ClosingPhase.after(epochs, recipe, train, validation, job.unlabelled))
        model = self.restore(tuned)
        if responses is None:  # Only the first process saves.
            return Fitted(model, None, None)
        if last_head is not None:
            set_head(model, last_head)
        final_logits = None
        if holds_out:
            responses = responses.carried_to(model, job.device)
            final_logits = answers_of(model, validation, job.device).logits
        fitted = calibrated(job, model, validation, logits, responses)
        history, best = state.log_history, state.best_model_checkpoint
        return replace(
            fitted,
            history=history,
            best_checkpoint=best,
            was_mirrored=recipe.flip is True,
            untuned_logits=untuned_logits,
            final_logits=final_logits,
        )

    def _train(self, job: Job, train: Split, validation: Split) -> VitkitTrainer:
        last = last_whole_checkpoint(job.output) if job.options.resume else None
        if job.options.resume:
            logger.info(f"resuming from {last or 'the start, as there is no checkpoint yet'}")
        cuda, images_seen = job.device.type == "cuda", len(train) * job.recipe.epochs
        if cuda and job.options.compile is None and images_seen >= _COMPILE_FROM:
            logger.info("this is a long run, which --compile may speed up")
        compiles = bool(job.options.compile) and can_compile(job.device)
        trainer = VitkitTrainer(
            self.prepare(job, last),
            _training_arguments(
                job, job.recipe, **_EVERY_EPOCH, torch_compile=compiles, report_to=list(job.options.report_to)
            ),
            train_dataset=train,
            eval_dataset=validation,
            teacher=job.teacher,
            recipe=job.recipe,
            unlabelled=job.unlabelled,
            cache_bytes=int(job.options.cache_gib * 2**30),
            callbacks=[PreferLastEpoch()],
        )
        if trainer.is_fsdp_enabled:
            saves_whole = "FULL" in str(trainer.accelerator.state.fsdp_plugin.state_dict_type)
            if not (self.works_with_fsdp and saves_whole):
                raise ValueError("FSDP needs --method full, and accelerate's --fsdp_state_dict_type FULL_STATE_DICT")
        _run(trainer, "training", str(last) if last else None)
        return trainer


def _close(job: Job, tuned: Any, phase: ClosingPhase) -> Any:
    """It writes no checkpoint: a run that is stopped in it resumes from the last epoch's, and repeats it."""
    args = _training_arguments(job, phase.recipe, save_strategy="no", logging_strategy="no", report_to=[])
    trainer = VitkitTrainer(
        tuned, args, train_dataset=phase.images, recipe=phase.recipe, unlabelled=phase.unlabelled, cache_bytes=0
    )
    trainer.teacher = job.teacher  # As it is. Given as an argument, it would be fitted to these few images anew.
    _run(trainer, "learning the held-out images")
    if not trainer.is_fsdp_enabled:
        return unwrapped(trainer)
    whole, weights = ViTForImageClassification(tuned.config), trainer.accelerator.get_state_dict(trainer.model)
    whole.image_processor = tuned.image_processor
    if trainer.is_world_process_zero():  # Only it has gathered them, and only it saves the model.
        whole.load_state_dict(weights)
    return whole


def _run(trainer: VitkitTrainer, title: str, checkpoint: str | None = None) -> None:
    trainer.remove_callback(PrinterCallback)
    with closing(Progress(title)) as progress:
        trainer.add_callback(progress)
        trainer.train(checkpoint)


def _training_arguments(job: Job, recipe: Recipe, **others: Any) -> TrainingArguments:
    processes = PartialState().num_processes
    if recipe.batch_size % processes:
        raise ValueError(f"{processes} processes cannot share a batch of {recipe.batch_size}; change --batch-size")
    per_process = recipe.batch_size // processes
    size = _device_batch(job.model.config, per_process, job.options.device_batch_size, job.device)
    cuda = job.device.type == "cuda"
    bf16 = fast_half_precision(job.device) and (cuda or job.model.config.hidden_size >= _CPU_BF16_FROM_WIDTH)
    args = TrainingArguments(
        str(job.output),
        **recipe.schedule(),
        per_device_train_batch_size=size,
        per_device_eval_batch_size=size,
        gradient_accumulation_steps=per_process // size,
        seed=job.settings.seed,
        use_cpu=job.device.type == "cpu",
        bf16=bf16,
        fp16=cuda and not bf16 and not recipe.muon,  # Muon cannot undo the scaling of the loss, so it gets fp32.
        optim="adamw_torch_fused",
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        **others,
    )
    use_one_gpu(args)
    return args


def _device_batch(config: ViTConfig, per_process: int, limit: int | None, device: torch.device) -> int:
    """The largest divisor of the batch that fits. Linux kills a process that runs out of RAM, so a CPU cannot retry."""
    if limit is None and device.type == "cpu":
        block = BlockCosts(config.hidden_size, config.intermediate_size)
        floats = config.num_hidden_layers * block.activations(config.patch_count + config.num_prefix_tokens)
        limit = max(1, _CPU_ACTIVATION_BYTES // (4 * floats))
    largest = min(limit or per_process, per_process)
    return max(size for size in range(1, largest + 1) if per_process % size == 0)


method = FineTune()
