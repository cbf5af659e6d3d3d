"""A whole run: from DATA to a model folder that is ready for the Hub."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..data.audit import warn_of_imbalance
from ..features.backbones import default_backbone, small_backbone
from ..features.encoder import Elsewhere
from ..formats.downloading import download_weights
from ..formats.opening import read_architecture
from ..heads.tasks import REGRESSION
from ..inference.training_set import write_published
from ..results.learning import Training
from ..results.sharing import Push
from ..support.global_state import trainer_state_kept
from ..support.machine import pick_device
from ..support.outputs import OutputFolder, output_folder, remove, staged_file, write_json
from ..support.ownership import CARD, CONFUSION_CHART, CURVES_CHART, MODEL_FILES, NEXT_RUN_FILE, RUN_FILE, TRAINING_SET
from ..support.presets import PRESETS
from .building import build_frozen, build_model, room_for_pixels
from .frozen import FrozenModel, note_saved_in
from .inputs import TrainingData, read_inputs
from .loop.checkpoints import list_checkpoints
from .methods import get_method
from .methods.base import Fitted, Job
from .plan import may_adapt, plan, require_open_to_search, starting_model, with_padding
from .processes import start_processes, was_launched
from .proportions import are_jpeg_thumbnails, needs_padding, size_for_patches
from .recipe import Recipe
from .records import Record, has_same_images, latest_record_file, new_record, read_record, require_same_run, resumed
from .saving import save_run
from .settings import Options, Settings

if TYPE_CHECKING:
    from .time_limit.search import Search

_WRITTEN = *MODEL_FILES, CARD, CONFUSION_CHART, CURVES_CHART, RUN_FILE, NEXT_RUN_FILE, TRAINING_SET
logger = logging.getLogger("vitkit")


def train(
    source: Any,
    settings: Settings,
    output: Path,
    options: Options,
    changes: dict[str, Any],
    repeated: Record | None = None,
    cluster: Elsewhere | None = None,
) -> Training:
    """Train, calibrate, save and perhaps push. `changes` alter the recipe, and `repeated` gave the settings."""
    uses_torch = _uses_torch(settings, options, changes)
    with ExitStack() as held:
        if uses_torch:
            held.enter_context(trainer_state_kept())
        processes, device = start_processes(options, uses_torch)
        if processes.is_main_process:
            held.enter_context(_claim(output, settings, options))
        earlier = _earlier_run(output, options)
        asked = settings
        if options.time_limit:
            require_open_to_search(settings, changes)
        if earlier:
            settings = resumed(settings, earlier)
        if processes.is_main_process:
            _prepare_push(settings, output, options, is_finished=bool(earlier and "results" in earlier))
        room = partial(room_for_pixels, settings.changed(model=starting_model(settings)), options)
        inputs = read_inputs(source, settings, room, may_adapt(settings, changes))
        if repeated and not has_same_images(repeated, inputs.facts):  # A time limit's cap was for those.
            settings = settings.changed(most_images=None)
        settings = _suited_to_data(settings, inputs)
        settings = plan(settings, changes, inputs.images_to_tune_on(settings.seed), device, bool(options.time_limit))
        if cluster and (options.time_limit or get_method(settings.method).follows_schedule):
            raise ValueError("--cluster encodes images for a head; drop it, or drop --time-limit and any tuning")
        if not (settings.normal or (settings.recipe and settings.recipe.balance_classes)):
            warn_of_imbalance(inputs.data)
        record = new_record(settings, inputs.facts, inputs.skipped)
        if earlier:
            require_same_run(output, earlier, record)

        if earlier and "results" in earlier and (output / "config.json").exists():
            logger.info(f"{output} is already finished")
            result: Training | None = replace(Training.of_record(earlier), output=output)
        else:
            given = inputs, output, options, device
            job_for = _job_maker(settings, *given) if uses_torch else partial(_frozen_job, *given)
            job, search = _first_job(job_for, settings, asked, changes, inputs, options, device)
            job = replace(job, cluster=cluster)
            result = _carry_out(job, job_for, search, inputs, record, processes, is_new=earlier is None)
        if result is None or not processes.is_main_process:
            return Training(
                str(settings.model), settings.method, inputs.data.classes, is_main_process=False, output=output
            )
        return replace(result, push=_push(output, options))


def _uses_torch(settings: Settings, options: Options, changes: dict[str, Any]) -> bool:
    """Whether the run may be more than one process that fits a head to labels."""
    has_more_to_it = options.time_limit or options.resume or settings.classes or settings.uses_names
    return bool(has_more_to_it or was_launched() or not may_adapt(settings, changes))


def _suited_to_data(settings: Settings, inputs: TrainingData) -> Settings:
    if inputs.unlabelled and not settings.teacher and not settings.unlabelled:  # It was left by a review.
        settings = settings.changed(method="head")
    train, model = inputs.data.splits.get("train"), starting_model(settings)
    if inputs.data.task is REGRESSION:
        settings = settings.changed(reading=replace(settings.reading, task="regression"))
    if train and settings.normal and not settings.image_size and model not in PRESETS:
        height, width = size = size_for_patches(train, inputs.aspects, read_architecture(model).patch_shape)
        logger.info(f"reading the images at {height}x{width}; a larger --image-size finds smaller defects, more slowly")
        settings = settings.changed(image_size=size)
    is_open = not (settings.model or settings.classes) and model == default_backbone()
    if train and is_open and are_jpeg_thumbnails(train):
        logger.info(f"the images are JPEG thumbnails, which {small_backbone()} reads better than {model}")
        settings = settings.changed(model=small_backbone())
    return with_padding(settings, train is not None and needs_padding(train, inputs.aspects))


def _claim(output: Path, settings: Settings, options: Options) -> AbstractContextManager[OutputFolder]:
    """The model may be the output itself, since it stays whole until the new one is. Its checkpoints do not."""
    checkpoints = list_checkpoints(output)
    for model in filter(None, (settings.model, settings.teacher)):
        if Path(model).resolve() in [checkpoint.resolve() for checkpoint in checkpoints]:
            raise ValueError(f"{model} is a checkpoint of the output, which this run would delete; choose another")
    holds_run = latest_record_file(output) is not None  # Then `_earlier_run` says which flag is needed.
    names = [*_WRITTEN, *(checkpoint.name for checkpoint in checkpoints)]
    sources = settings.data if isinstance(settings.data, list) else [settings.data]
    inputs = [source for source in (*sources, settings.unlabelled) if source]
    return output_folder(output, options.overwrite or holds_run, names, inputs)


def _earlier_run(output: Path, options: Options) -> Record | None:
    file = latest_record_file(output)
    if file and options.resume:
        return read_record(file)
    if file and not options.overwrite:
        raise FileExistsError(f"{output} holds a run; pass --resume to continue it, or --overwrite to replace it")
    return None


def _frozen_job(inputs: TrainingData, output: Path, options: Options, device: str, settings: Settings) -> Job:
    model = build_frozen(settings, inputs.data, options.allow_pickle, inputs.bit_depth)
    return Job(model, inputs.data, settings, None, None, inputs.unlabelled, output, options, device, inputs.decoded)


def _job_maker(
    first: Settings, inputs: TrainingData, output: Path, options: Options, device: str
) -> Callable[[Settings], Job]:
    """All the jobs of a search share one teacher."""
    from accelerate.utils import set_seed

    from .names import names_for
    from .teacher import Teacher

    teacher = Teacher.load(first.teacher, options.allow_pickle) if first.teacher else None
    if teacher is not None:
        teacher.has_learnt = inputs.teacher_has_learnt

    def job_for(settings: Settings) -> Job:
        set_seed(settings.seed)
        model = build_model(settings, inputs.data, options.allow_pickle, inputs.bit_depth)
        names = names_for(settings, inputs.data.classes, options.allow_pickle)
        return Job(
            model, inputs.data, settings, teacher, names, inputs.unlabelled, output, options, device, inputs.decoded
        )

    return job_for


def _first_job(
    job_for: Callable[[Settings], Job],
    settings: Settings,
    asked: Settings,
    changes: dict[str, Any],
    inputs: TrainingData,
    options: Options,
    device: str,
) -> tuple[Job, "Search | None"]:
    """The job, and under a time limit the search that starts from it."""
    if not options.time_limit or settings.data is None:
        if settings.classes:  # Or the image tower would be downloaded twice.
            download_weights(str(settings.model), with_text_tower=True)
        return job_for(settings), None
    from .time_limit.clock import Clock
    from .time_limit.search import Search
    from .time_limit.trials import Trials

    clock = Clock(options.time_limit, options.started, pick_device(device))
    with clock.paused():
        download_weights(str(settings.model), with_text_tower=bool(settings.classes))
    job = job_for(settings)
    may_change_model = asked.model is None and not (settings.classes or settings.image_size)
    return job, Search(
        Trials(job, clock, job_for), inputs.aspects, may_change_model, may_mirror=changes.get("flip", True)
    )


def _carry_out(
    job: Job,
    job_for: Callable[[Settings], Job],
    search: "Search | None",
    inputs: TrainingData,
    record: Record,
    processes: Any,
    is_new: bool,
) -> Training | None:
    method = get_method(job.settings.method)
    processes.wait_for_everyone()  # All have seen the folder as it was.
    if processes.is_main_process and is_new:
        _begin(job.output, record, method.writes_checkpoints)
    processes.wait_for_everyone()
    if not (processes.is_main_process or method.writes_checkpoints):
        return None
    job, fitted = search.run() if search else (job, method.fit(job))
    if not processes.is_main_process:
        return None
    record = new_record(job.settings, record["data"], record["skipped"])
    if _did_harm(job, fitted):
        balance = Recipe(balance_classes=job.recipe.balance_classes)
        job = replace(
            job_for(job.settings.changed(method="head", recipe=balance, teacher=None)), teacher=None, unlabelled=None
        )
        fitted = replace(get_method("head").fit(job), best_checkpoint=fitted.best_checkpoint)  # for whoever wants it
    result = save_run(job, fitted, inputs, record, search.trials.tried if search else None)
    if isinstance(job.backbone, FrozenModel):
        note_saved_in(job.backbone, job.output)
    return result


def _did_harm(job: Job, fitted: Fitted) -> bool:
    """Whether tuning made the model less accurate on the images that it was scored on."""
    if fitted.scored is None or fitted.untuned_logits is None:
        return False
    task = job.data.classification
    labels = task.labels(fitted.scored.split, job.data.classes)
    before = task.accuracy(fitted.untuned_logits, labels)
    after = min(task.accuracy(each, labels) for each in (fitted.scored.logits, fitted.final_logits) if each is not None)
    if after < before:
        logger.warning(
            f"tuning took the accuracy on {labels.shape[0]} held-out images from {before:.1%} to {after:.1%}, "
            "so the model that is saved is the backbone as it came, with the default head"
        )
    return after < before


def _begin(output: Path, record: Record, writes_checkpoints: bool) -> None:
    """An earlier model keeps its own run.json until it is replaced."""
    for stale in list_checkpoints(output) if writes_checkpoints else ():
        remove(stale)
    holds_model = (output / "config.json").exists() or (output / NEXT_RUN_FILE).exists()
    with staged_file(output / (NEXT_RUN_FILE if holds_model else RUN_FILE)) as draft:
        write_json(draft, record)


def _prepare_push(settings: Settings, output: Path, options: Options, is_finished: bool) -> None:
    """Whatever would refuse the push does so before the training."""
    if not options.push_to_hub or is_finished:
        return
    from ..hub import publishing

    sources = [str(model) for model in (starting_model(settings), settings.teacher) if model]
    publishing.prepare_for_training(options.push_to_hub, options.private, sources, output)


def _push(output: Path, options: Options) -> Push | None:
    if not options.push_to_hub:
        return None
    from ..hub import publishing

    try:
        with publishing.prepared(output, options.push_to_hub, options.private, write_published) as upload:
            pushed = upload.send()
    except OSError as error:
        raise OSError(f"{error}. The model is safe in {output}") from error
    for line in pushed.lines():
        logger.info(line)
    return pushed
