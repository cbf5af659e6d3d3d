"""`vitkit calibrate`: fit a finished model's temperature, and its thresholds for abstaining. No answer changes."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..architecture import PRECISION_KEY
from ..data.options import ReadOptions
from ..data.preparation import Prepared, prepare
from ..data.scorable import scorable
from ..data.sources import describe, load_data, pick_split
from ..data.splits import LabelledData, Split
from ..evaluation.metrics import Scorecard
from ..features.probing import class_means_of
from ..formats.onnx_format import require_onnx
from ..formats.opening import int8_graph, note_precision, open_model, optimized_precision
from ..heads.abstainer import Abstainer
from ..heads.calibration import fit_temperature
from ..heads.class_means import FEWEST_IN_A_MEAN, MOST_IN_ALL_MEANS, ClassMeans
from ..heads.tasks import Task
from ..hub.exported_card import copy_card
from ..hub.refresh import is_vitkit_model
from ..inference.classifier import Classifier
from ..inference.learnt import learnt_digests
from ..inference.training_set import TrainingSet
from ..repository import ADAPTER_CONFIG, find_file, keep_records_at_home, read_config
from ..results.learning import Calibration
from ..results.scores import Basis
from ..support.outputs import output_folder
from ..support.ownership import INT8_GRAPH, MODEL_FILES, TRAINING_SET, owned_in_folder
from ..support.text import first_few
from .methods.tuning import divide_logits

FEWEST_TO_CALIBRATE = 10

logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class Calibrator:
    """A model, and what to calibrate it on."""

    model: str
    data: Any
    reading: ReadOptions
    split: str | None
    target_accuracy: float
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
            result, known = self._fit()
            with folder.replacing(keep=owned_in_folder(output) if in_place else ()) as draft:
                _save_divided(self.model, result.temperature, draft)
                known.save(draft)
                if not in_place:
                    copy_card(self.model, draft)
            keep_records_at_home(output)
        return replace(result, output=output)

    def _fit(self) -> tuple[Calibration, TrainingSet]:
        classifier = Classifier(self.model, device=self.device)
        if classifier.task is None:
            raise ValueError(f"{self.model} is a regression model, and has no scores to calibrate; give a classifier")
        classes, task = classifier.labels, classifier.task
        data = load_data(self.data, self.reading, classes, multi_label=task.is_multi_label)
        prepared = prepare(data, self.skip_unreadable)
        earlier = TrainingSet.if_any(self.model)
        learnt = learnt_digests(self.model, earlier, prepared.audit.sketches)
        name, judges, basis = self._unseen_images(data, prepared, learnt)
        labels = task.labels(judges, classes).toarray()
        logits, pooled = classifier.logits_and_pooled(judges, "calibrating")
        temperature = _temperature(logits, labels, task, may_be_learnt=learnt is None)
        before, after = Scorecard(classes, task), Scorecard(classes, task)
        before.add(logits, labels)
        after.add(logits / temperature, labels)

        known = earlier if earlier and earlier.knows_images else TrainingSet(None)
        if known.abstainer:
            region, distances = known.abstainer.region, known.abstainer.region.distances(pooled)
        else:
            means = _class_means(classifier, prepared, name, judges, pooled)
            region, distances = means.region(), means.left_out_distances(pooled, np.asarray(judges.groups))
        abstainer = Abstainer.fit(task, region, logits / temperature, labels, distances, self.target_accuracy)
        head_settings = known.head_settings and replace(known.head_settings, target_accuracy=self.target_accuracy)
        known = replace(known, abstainer=abstainer, head_settings=head_settings)

        abstention = after.abstention(abstainer.is_sure(logits / temperature, distances), judges.groups)
        abstention = replace(abstention, target_accuracy=self.target_accuracy)
        scores = replace(after.summary(judges.groups), abstention=abstention, basis=basis)
        error_before, skipped = before.summary().calibration_error, list(prepared.audit.unreadable)
        return Calibration(temperature, error_before, name, skipped, scores=scores), known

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


def _temperature(logits: np.ndarray, labels: np.ndarray, task: Task, may_be_learnt: bool) -> float:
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
    if (means := class_means_of(images, pooled)) is None:
        raise ValueError(f"fewer than {FEWEST_IN_A_MEAN} of these images are different ones; give more")
    return means


def _save_divided(source: str, temperature: float, folder: Path) -> None:
    model = open_model(source, as_transformers=True)
    divide_logits(model, temperature)
    model.save_pretrained(folder)
    precision = optimized_precision(source)
    if not find_file(source, ADAPTER_CONFIG) and PRECISION_KEY in read_config(source):
        note_precision(folder, precision)
    if precision == "int8":
        (folder / INT8_GRAPH).write_bytes(_divided_graph(int8_graph(source), temperature))


def _divided_graph(file: Path, temperature: float) -> bytes:
    require_onnx()
    import onnx

    model = onnx.load_model_from_string(file.read_bytes())
    graph = model.graph
    raw, divisor = (f"{name}_{len(graph.node)}" for name in ("logits", "temperature"))
    for node in graph.node:
        node.output[:] = [raw if name == "logits" else name for name in node.output]
    graph.initializer.append(onnx.numpy_helper.from_array(np.array(temperature, np.float32), divisor))
    graph.node.append(onnx.helper.make_node("Div", [raw, divisor], ["logits"]))
    return bytes(model.SerializeToString())
