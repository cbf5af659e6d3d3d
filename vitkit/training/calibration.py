"""`vitkit calibrate`: fit a finished model's temperature, its thresholds for abstaining, and any operating points.

Only new operating points change an answer.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..architecture import ANOMALY, PRECISION_KEY, Architecture
from ..data.options import ReadOptions
from ..data.preparation import Prepared, prepare
from ..data.scorable import scorable
from ..data.sources import describe, load_data_for, pick_split
from ..data.splits import LabelledData, Split
from ..evaluation.metrics import Scorecard
from ..features.probing import class_means_of, divide_logits
from ..formats.onnx_session import require_onnx
from ..formats.opening import int8_graph, note_precision, open_model, optimized_precision
from ..heads.abstainer import Abstainer
from ..heads.calibration import fit_temperature
from ..heads.class_means import FEWEST_IN_A_MEAN, MOST_IN_ALL_MEANS, ClassMeans, unrelated_distance
from ..heads.operating_points import as_option, fit_shifts, recall_in, require_classes, shifts_in
from ..heads.tasks import Classification
from ..hub.exported_card import copy_card, restate_results
from ..hub.refresh import is_vitkit_model
from ..inference.classifier import Classifier
from ..inference.learnt import learnt_digests
from ..inference.training_set import TrainingSet
from ..repository import ADAPTER_CONFIG, find_file, keep_records_at_home, read_config
from ..results.learning import Calibration
from ..results.scores import Basis
from ..support.outputs import output_folder
from ..support.ownership import CARD, INT8_GRAPH, MODEL_FILES, TRAINING_SET, owned_in_folder
from ..support.text import first_few

FEWEST_TO_CALIBRATE = 10

logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class _Change:
    """The new logits are the old ones over the temperature, plus the offsets."""

    temperature: float
    offsets: np.ndarray
    operating_points: dict[str, Any] | None


@dataclass(frozen=True)
class Calibrator:
    """A model, and what to calibrate it on."""

    model: str
    data: Any
    reading: ReadOptions
    split: str | None
    target_accuracy: float
    recall: Mapping[str, float] | None  # None keeps the model's own operating points
    skip_unreadable: bool
    device: str | None

    def run(self, output: Path, overwrite: bool) -> Calibration:
        """`output` may be the model's own folder."""
        in_place = output.exists() and Path(self.model).exists() and output.samefile(self.model)
        if in_place and (not is_vitkit_model(output) or (output / ADAPTER_CONFIG).exists()):
            raise ValueError(
                f"{output} holds an adapter or another library's model; pass --output for a calibrated copy"
            )
        with output_folder(output, overwrite or in_place, [*MODEL_FILES, TRAINING_SET]) as folder:
            result, known, change = self._fit()
            with folder.replacing(keep=owned_in_folder(output) if in_place else ()) as draft:
                _save_changed(self.model, change, draft)
                known.save(draft)
                if not in_place:
                    copy_card(self.model, draft)
                if self.recall and result.scores:
                    is_users = in_place and (output / CARD).exists() and CARD not in owned_in_folder(output)
                    restate_results(self.model, draft, result.scores, in_card=not is_users)
                    if is_users:
                        logger.warning(f"{output / CARD} has been edited, so it keeps its old scores; correct them")
            keep_records_at_home(output)
        return replace(result, output=output)

    def _fit(self) -> tuple[Calibration, TrainingSet, _Change]:
        classifier = Classifier(self.model, device=self.device)
        if classifier.task is None:
            raise ValueError(f"{self.model} is a regression model, and has no scores to calibrate; give a classifier")
        config, classes, task = classifier.config, classifier.labels, classifier.task
        recall = self._recall_for(config)
        data = load_data_for(config, self.data, self.reading)
        prepared = prepare(data, self.skip_unreadable)
        earlier = TrainingSet.if_any(self.model)
        learnt = learnt_digests(self.model, earlier, prepared.audit.sketches)
        name, judges, basis = self._unseen_images(data, prepared, learnt)
        labels = task.labels(judges, classes).toarray()
        if list(judges.counts()) == [config.normal_label]:
            raise ValueError(f"the {name} images that are new to {self.model} are all normal; add some defects")
        given, pooled = classifier.logits_and_pooled(judges, "calibrating")
        unshifted = given - shifts_in(config)
        temperature = _temperature(unshifted, labels, task, may_be_learnt=learnt is None)
        shifts = kept = shifts_in(config) / temperature
        if self.recall:
            shifts = fit_shifts(task, unshifted / temperature, labels, classes, recall)
        change = _Change(temperature, shifts - kept, as_option(classes, recall, shifts))
        logits = given / temperature + change.offsets
        before, after = Scorecard(classes, task), Scorecard(classes, task, recall, config.normal_label)
        before.add(given, labels)
        after.add(logits, labels)

        known = earlier if earlier and earlier.knows_images else TrainingSet(None)
        if known.abstainer:
            region = replace(known.abstainer.region, unrelated=unrelated_distance(config))
            distances = region.distances(pooled)
        else:
            means = _class_means(classifier, prepared, name, judges, pooled)
            region, distances = means.region(), means.left_out_distances(pooled, np.asarray(judges.groups))
        abstainer = Abstainer.fit(task, region, logits, labels, distances, self.target_accuracy)
        head_settings = known.head_settings and replace(known.head_settings, target_accuracy=self.target_accuracy)
        known = replace(known, abstainer=abstainer, head_settings=None if recall else head_settings)

        abstention = after.abstention(abstainer.is_sure(logits, distances), judges.groups)
        abstention = replace(abstention, target_accuracy=self.target_accuracy)
        scores = replace(after.summary(judges.groups), abstention=abstention, basis=basis)
        for caveat in scores.caveats() if self.recall else ():
            logger.warning(caveat)
        error_before, skipped = before.summary().calibration_error, list(prepared.audit.unreadable)
        return Calibration(temperature, error_before, name, skipped, scores=scores), known, change

    def _recall_for(self, config: Architecture) -> dict[str, float]:
        """A model that has seen no defects calls every kind an anomaly."""
        recall = dict(self.recall or recall_in(config))
        if config.normal_label and ANOMALY in config.labels:
            ascending = sorted(recall.items(), key=lambda item: item[1])
            recall = {name if name in config.labels else ANOMALY: share for name, share in ascending}
        require_classes(recall, config.labels)
        return recall

    def _unseen_images(
        self, data: LabelledData, prepared: Prepared, learnt: np.ndarray | None
    ) -> tuple[str, Split, Basis]:
        """A model is too sure of the images that it has learnt from. Where those are not known, train comes last."""
        source = describe(self.data)
        usual = ("validation", "test", "train") if learnt is None else ("validation", "train", "test")
        names = (
            [pick_split(data, self.split, source)] if self.split else [name for name in usual if name in data.splits]
        )
        for name in names:
            found = scorable(prepared, name, [learnt])
            if len(found) >= FEWEST_TO_CALIBRATE:
                logger.info(f"calibrating on {len(found)} of the {len(data.splits[name])} {name} images")
                return name, found.images, found.basis()
        raise ValueError(
            f"{source} has fewer than {FEWEST_TO_CALIBRATE} images that {self.model} was not trained on; give more"
        )


def _temperature(logits: np.ndarray, labels: np.ndarray, task: Classification, may_be_learnt: bool) -> float:
    temperature = fit_temperature(logits, labels, task)
    if may_be_learnt and temperature < 1 and task.is_right(logits, labels).all():
        logger.warning("no answer is wrong, as on a model's own training images, so the scores are not made any surer")
        return 1.0
    return temperature


def _class_means(
    classifier: Classifier, prepared: Prepared, split: str, images: Split, pooled: np.ndarray
) -> ClassMeans:
    """Of the split's images, and of any training images, which show where known ones lie too."""
    if split != "train" and "train" in prepared.splits:
        train = prepared.grouped("train").even_sample(MOST_IN_ALL_MEANS, seed=0)
        images, pooled = images + train, np.concatenate([pooled, classifier.logits_and_pooled(train, "encoding")[1]])
    counts = images.counts()
    if missing := [name for name in classifier.labels if name not in counts]:
        logger.warning(f"there are no images of {first_few(missing)}, so --abstain may call those unknown; add some")
    if (means := class_means_of(images, pooled, classifier.config)) is None:
        raise ValueError(f"fewer than {FEWEST_IN_A_MEAN} of these images are different ones; give more")
    return means


def _save_changed(source: str, change: _Change, folder: Path) -> None:
    model = open_model(source, as_transformers=True)
    divide_logits(model, change.temperature, change.offsets)
    model.config.operating_points = change.operating_points
    model.save_pretrained(folder)
    precision = optimized_precision(source)
    if not find_file(source, ADAPTER_CONFIG) and PRECISION_KEY in read_config(source):
        note_precision(folder, precision)
    if precision == "int8":
        (folder / INT8_GRAPH).write_bytes(_changed_graph(int8_graph(source), change))


def _changed_graph(file: Path, change: _Change) -> bytes:
    require_onnx()
    import onnx

    model = onnx.load_model_from_string(file.read_bytes())
    graph = model.graph
    raw, divisor, divided, offsets = (
        f"{name}_{len(graph.node)}" for name in ("logits", "temperature", "divided", "add")
    )
    for node in graph.node:
        node.output[:] = [raw if name == "logits" else name for name in node.output]
    for name, value in (divisor, change.temperature), (offsets, change.offsets):
        graph.initializer.append(onnx.numpy_helper.from_array(np.array(value, np.float32), name))
    graph.node.append(onnx.helper.make_node("Div", [raw, divisor], [divided]))
    graph.node.append(onnx.helper.make_node("Add", [divided, offsets], ["logits"]))
    return bytes(model.SerializeToString())
