"""Try a short list of candidates, and save the fastest that stays inside an accuracy budget."""

import logging
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path

import numpy as np

from ..features.encoder import Encoder
from ..features.variant import Variant
from ..formats.destination import model_paths, require_apart
from ..formats.opening import note_precision, open_model
from ..heads.abstainer import Abstainer
from ..heads.features import LogitsAndPooled
from ..hub.card import write_optimized_card
from ..inference.training_set import TrainingSet
from ..repository import keep_records_at_home
from ..results.optimization import Loss, Optimization, ShapeVerdict, Timing, Verdict
from ..support.outputs import output_folder, write_json
from ..support.ownership import CARD, INT8_GRAPH, MODEL_FILES, SEARCH_RECORD, TRAINING_SET
from ..training.time_limit.clock import Clock
from .judges import FEWEST_IMAGES, JudgedOn, JudgingData
from .reshaping import Reshaper
from .runner import Runner, lower_precisions, race
from .shapes import Original, Shape

_SHARE_FOR_EXACT = 0.45  # of the time, at most
_IMAGES_A_TRIAL = 64  # To build a candidate, time it and judge it on a few takes as long as so many exact answers.
_SLOWER_FROM_FILES = 1.2  # than from the pixels that a candidate is timed on
logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class Candidate:
    shape: Shape
    precision: str
    speed: Timing
    loss: Loss | None = None  # None if it was too slow to be worth judging
    fits: bool = False
    int8_graph: bytes | None = None

    @property
    def name(self) -> str:
        name = ", ".join(filter(None, [self.shape.name, self.precision]))
        return "exact" if name == "fp32" else name

    def save(self, folder: Path) -> None:
        self.shape.model.save_pretrained(folder)
        note_precision(folder, self.precision)
        if self.int8_graph is not None:
            (folder / INT8_GRAPH).write_bytes(self.int8_graph)
        if self.shape.known is not None:
            self.shape.known.save(folder)


def optimize(
    source: str, data: JudgingData, max_drop: float, output: Path, clock: Clock, overwrite: bool = False
) -> Optimization:
    """Save the winner, or else the exact model."""
    require_apart(output, [*data.paths, *model_paths(source)])
    files = *MODEL_FILES, CARD, SEARCH_RECORD, INT8_GRAPH, TRAINING_SET
    with output_folder(output, overwrite, files, inputs=[source, *data.paths]) as folder:
        search = BudgetSearch.begin(source, data, max_drop, output, clock)
        search.run()
        winner, result = search.best, search.result()
        with folder.replacing() as draft:
            winner.save(draft)
            write_json(draft / SEARCH_RECORD, result.metrics)
            write_optimized_card(draft, output.resolve().name, source, result, winner.shape.student)
        keep_records_at_home(output)
    # optimized.json is shared, so it has no paths.
    return replace(result, output=output, skipped=search.original.judges.skipped)


@dataclass
class BudgetSearch:
    original: Original
    exact: Runner
    max_drop: float
    clock: Clock
    seed: int
    tried: list[Candidate] = field(default_factory=list)  # the exact model first
    shapes: list[ShapeVerdict] = field(default_factory=list)
    ran_out: bool = False

    @classmethod
    def begin(cls, source: str, data: JudgingData, max_drop: float, output: Path, clock: Clock) -> "BudgetSearch":
        """Choose the images, and get the exact model's answers to as many as the time allows."""
        with clock.paused():  # It may be a download.
            model = open_model(source, as_transformers=True, token_merging=0)
        known = TrainingSet.if_any(source)
        judges = data.judges(source, model.config, known, output)
        exact = Runner(model, "fp32", clock.device, judges.unlabelled or judges.images)
        variant = Variant.of(source, model)
        clock.time_encoding(variant, 1 / max(exact.rate(), exact.rate()))
        encoder = Encoder(model, clock.device, "fp32")  # Or bf16 would be compared with itself.
        room = _SHARE_FOR_EXACT * clock.left / clock.per_image(variant)
        views = known.head_settings.views if known and known.head_settings else ["whole"]
        if judges.to_encode(encoder, views) > room:
            judges = judges.at_most(max(FEWEST_IMAGES, int(room / len(views))))
            logger.info(f"there is time to judge by {len(judges.images)} images, and the head stays as it is")
        if judges.kind is JudgedOn.LEARNT:
            logger.warning("the model was trained on these images, so they hide its losses; give others")
        return cls(Original.of(variant, encoder, known, judges), exact, max_drop, clock, data.seed)

    @property
    def best(self) -> Candidate:
        return max((each for each in self.tried if each.fits), key=lambda each: each.speed.speedup)

    def run(self) -> None:
        shape, data = self.original.shape, self.original.data
        no_loss = replace(self.original.reference.loss(shape.left_out), interval=(0.0, 0.0), most_drop=0.0)
        self.tried.append(Candidate(shape, "fp32", race(self.exact, self.exact), no_loss, fits=True))
        precisions = lower_precisions(self.clock.device, shape.model.config.hidden_act)
        if cheaper := data and Reshaper(self.original, data, self.max_drop, self.clock, self.shapes).cheapest():
            for precision in "fp32", *precisions:
                self._try(cheaper, precision)
        reached = self.best.precision  # At that one, or a later, the model as it came would be slower.
        for precision in takewhile(lambda each: each != reached, precisions):
            self._try(shape, precision)

    def _try(self, shape: Shape, precision: str) -> None:
        if self.clock.left < _IMAGES_A_TRIAL * self.clock.per_image(self.original.variant):
            self.ran_out = True
            return
        runner = replace(self.exact, model=shape.model, precision=precision)
        candidate = Candidate(shape, precision, race(runner, self.exact))
        logger.info(f"{candidate.name}: {candidate.speed.speedup:.2f}x")
        is_fastest = candidate.speed.faster and candidate.speed.speedup > self.best.speed.speedup
        try:
            self.tried.append(self._judged(candidate, runner) if is_fastest else candidate)
        except FloatingPointError:
            logger.warning(f"{candidate.name} is left out of the search: its outputs are not finite")

    def _judged(self, candidate: Candidate, runner: Runner) -> Candidate:
        """On as many images as the time allows."""
        shape, reference, judges = candidate.shape, self.original.reference, self.original.judges
        if candidate.precision == "fp32":  # The shape has been judged already.
            return replace(candidate, loss=reference.loss(shape.left_out), fits=True)
        count = max(FEWEST_IMAGES, int(self.clock.left * candidate.speed.images_per_second / _SLOWER_FROM_FILES))
        rows = np.sort(np.random.default_rng(self.seed).permutation(len(judges.images))[:count])
        before, after = (
            LogitsAndPooled(*(each[rows] for each in shape.answers)),
            runner.answers(judges.images.select(rows)),
        )
        moves = after.logits - before.logits  # On a training image, these are added to the answer that left it out.
        if shape is self.original.shape:
            loss = reference[rows].rounding_loss(moves, are_given=judges.kind is not JudgedOn.LEFT_OUT)
        else:
            loss = reference[rows].loss(shape.left_out[rows] + moves)
        if shape.known and shape.known.abstainer:
            abstainer = _allowing_for(shape.known.abstainer, before, after)
            shape = replace(shape, known=replace(shape.known, abstainer=abstainer))
        graph = runner.int8_graph if candidate.precision == "int8" else None
        return replace(candidate, shape=shape, loss=loss, fits=loss.most_drop <= self.max_drop, int8_graph=graph)

    def result(self) -> Optimization:
        winner, judges = self.best, self.original.judges
        model, loss = winner.shape.model, winner.loss
        assert loss is not None
        rejected = [each.loss for each in self.tried if each.loss and not each.fits]
        return Optimization(
            chosen=winner.name,
            improved=winner is not self.tried[0],
            precision=winner.precision,
            token_merging=0,
            student=winner.shape.student is not None,
            blocks=model.config.num_hidden_layers,
            image_size=list(model.image_processor.output_size),
            speedup=winner.speed.speedup,
            drop=loss.drop,
            interval=loss.interval,
            judged_on=judges.kind.value,
            most_drop=loss.most_drop if judges.kind is JudgedOn.NEW else None,
            max_drop=self.max_drop,
            too_few_images=any(each.drop <= self.max_drop / 2 for each in rejected),
            out_of_time=self.ran_out and winner.precision == "fp32",
            labelled=loss.accuracy is not None,
            device=self.clock.device.type,
            images=loss.count,
            skipped_images=len(judges.skipped),
            candidates=[Verdict(each.name, each.precision, each.loss, each.fits, each.speed) for each in self.tried],
            shapes=self.shapes,
        )


def _allowing_for(abstainer: Abstainer, before: LogitsAndPooled, after: LogitsAndPooled) -> Abstainer:
    """Rounding makes every image look a little less usual, so the thresholds move along with them."""
    region, detector = abstainer.region, abstainer.out_of_distribution
    was, now = region.distances(before.pooled), region.distances(after.pooled)
    region = replace(region, radius=region.radius + max(0.0, float(np.quantile(now - was, 0.95))))
    if detector is not None:
        added = detector.score_samples(after.logits, now) - detector.score_samples(before.logits, was)
        detector = replace(detector, centre=detector.centre + float(added.mean()))
    return replace(abstainer, region=region, out_of_distribution=detector)
