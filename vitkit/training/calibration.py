"""`vitkit calibrate`: fit a finished model's temperature, and its thresholds for abstaining. No answer changes."""

import logging
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..architecture import PRECISION_KEY, Task
from ..data.options import ReadOptions
from ..data.preparation import Prepared, prepare
from ..data.sources import describe, load_data, pick_split
from ..data.splits import LabelledData, Split, dense
from ..data.unseen import unseen
from ..evaluation.metrics import Scorecard
from ..features.calibration import fit_temperature
from ..formats.onnx_format import require_onnx
from ..formats.opening import int8_graph, note_precision, open_model, optimized_precision
from ..hub.refresh import is_vitkit_model
from ..inference.classifier import Classifier
from ..inference.decisions import is_right
from ..inference.learnt import learnt_digests
from ..inference.training_set import (
    FEWEST_TO_CALIBRATE,
    MOST_VECTORS,
    LeftOut,
    TrainingSet,
    class_means_of,
    farthest_known,
    known_region,
)
from ..repository import ADAPTER_CONFIG, find_file, keep_records_at_home, read_config
from ..support.outputs import output_folder
from ..support.ownership import (
    CARD,
    CONFUSION_CHART,
    CURVES_CHART,
    INT8_GRAPH,
    LICENCE,
    MODEL_FILES,
    SEARCH_RECORD,
    TRAINING_SET,
    owned_in_folder,
)
from ..support.text import first_few
from .methods.tuning import divide_logits
from .objective import label_rows

logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class Calibration:
    """A model, and what to calibrate it on."""

    model: str
    data: Any
    reading: ReadOptions
    split: str | None
    target_accuracy: float
    skip_unreadable: bool
    device: str | None

    def run(self, output: Path, overwrite: bool) -> dict[str, Any]:
        """`output` may be the model's own folder."""
        in_place = output.exists() and Path(self.model).exists() and output.samefile(self.model)
        if in_place and (not is_vitkit_model(output) or (output / ADAPTER_CONFIG).exists()):
            raise ValueError(
                f"{output} holds an adapter or another library's model; pass --output for a calibrated copy"
            )
        with output_folder(output, overwrite or in_place, [*MODEL_FILES, TRAINING_SET]) as folder:
            results, known = self._fit()
            with folder.replacing(keep=owned_in_folder(output) if in_place else ()) as draft:
                _save_divided(self.model, results["temperature"], draft)
                known.save(draft)
                if not in_place:
                    _copy_card(self.model, draft)
            keep_records_at_home(output)
        return results | {"output": str(output)}

    def _fit(self) -> tuple[dict[str, Any], TrainingSet]:
        classifier = Classifier(self.model, device=self.device)
        classes, task = classifier.labels, classifier.task
        if task is Task.REGRESSION:
            raise ValueError(f"{self.model} is a regression model, and has no scores to calibrate; give a classifier")
        data = load_data(self.data, self.reading, classes, multi_label=task is Task.MULTI_LABEL)
        prepared = prepare(data, self.skip_unreadable)
        earlier = TrainingSet.if_any(self.model)
        learnt = learnt_digests(self.model, earlier, prepared.audit.sketches)
        name, judges, basis = self._unseen_images(data, prepared, learnt)
        targets = torch.from_numpy(dense(judges.targets(classes, task)))
        logits, pooled = classifier.logits_and_pooled(judges, "calibrating")
        temperature = _temperature(logits, targets, task, may_be_learnt=learnt is None)

        before, after = Scorecard(classes, task), Scorecard(classes, task)
        before.add(logits, targets)
        after.add(logits / temperature, targets)
        distances: Tensor | None
        means: Tensor | None
        knows_images = earlier is not None and earlier.knows_images
        examples = (judges, pooled) if knows_images else _examples(classifier, prepared, name, judges, pooled)
        if earlier is not None and knows_images and earlier.habits:
            distances, means = earlier.habits.distances(pooled), earlier.habits.means
        else:
            distances, means = _distances_to_means(*examples, len(judges))
        left_out = LeftOut(logits / temperature, is_right(logits, targets, task), distances, means)
        least, habits = left_out.thresholds(task, self.target_accuracy)
        if earlier is not None and knows_images:
            head_settings = earlier.head_settings and earlier.head_settings | {"target_accuracy": self.target_accuracy}
            farthest = max(earlier.farthest, farthest_known(earlier.distances(pooled)))
            known = replace(
                earlier, farthest=farthest, least_confidence=least, head_settings=head_settings, habits=habits
            )
        else:
            known = TrainingSet(np.empty(0, np.uint64), *known_region(*examples), least, None, habits)

        abstention = after.abstention(known.is_sure(left_out.logits, distances, task).numpy(), judges.groups)
        results = after.summary(judges.groups) | basis
        results |= {
            "abstention": abstention | {"target_accuracy": self.target_accuracy},
            "temperature": temperature,
            "calibration_error_before": before.summary()["calibration_error"],
            "split": name,
            "skipped": list(prepared.audit.unreadable),
        }
        return results, known

    def _unseen_images(
        self, data: LabelledData, prepared: Prepared, learnt: np.ndarray | None
    ) -> tuple[str, Split, dict[str, Any]]:
        """A model is too sure of the images that it has learnt from. Where those are not known, train comes last."""
        source = describe(self.data)
        usual = ("validation", "test", "train") if learnt is None else ("validation", "train", "test")
        names = (
            [pick_split(data, self.split, source)] if self.split else [name for name in usual if name in data.splits]
        )
        for name in names:
            found = unseen(prepared, name, learnt)
            if len(found.kept) >= FEWEST_TO_CALIBRATE:
                logger.info(f"calibrating on {len(found.kept)} of the {len(data.splits[name])} {name} images")
                judges = prepared.occasions(name, only=found.kept)
                return name, judges.images, judges.record() | found.record(len(data.unchecked.get(name, ())))
        raise ValueError(
            f"{source} has fewer than {FEWEST_TO_CALIBRATE} images that {self.model} was not trained on; give more"
        )


def _temperature(logits: Tensor, targets: Tensor, task: Task, may_be_learnt: bool) -> float:
    rows, _ = label_rows(targets, logits.shape[1], task)
    temperature = fit_temperature(logits, rows, task)
    if may_be_learnt and temperature < 1 and is_right(logits, targets, task).all():
        logger.warning("no answer is wrong, as on a model's own training images, so the scores are not made any surer")
        return 1.0
    return temperature


def _examples(
    classifier: Classifier, prepared: Prepared, split: str, examples: Split, pooled: Tensor
) -> tuple[Split, Tensor]:
    """The split's images and `pooled` vectors, then any training images, which show where known ones lie too."""
    if split != "train" and "train" in prepared.splits:
        train = prepared.grouped("train").even_sample(MOST_VECTORS, seed=0)
        examples, pooled = examples + train, torch.cat([pooled, classifier.logits_and_pooled(train, "encoding")[1]])
    counts = examples.counts()
    missing = [name for name in classifier.labels if name not in counts]
    if missing:
        logger.warning(f"there are no images of {first_few(missing)}, so --abstain may call those unknown; add some")
    return examples, pooled


def _distances_to_means(examples: Split, pooled: Tensor, count: int) -> tuple[Tensor | None, Tensor | None]:
    """For the first `count` examples, each left out; and the class means."""
    found = class_means_of(examples, pooled)
    if found is None:
        return None, None
    return found.distances(pooled[:count], np.asarray(examples.groups)[:count]), found.means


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


def _copy_card(source: str, folder: Path) -> None:
    """With what it links to."""
    names = CARD, CONFUSION_CHART, CURVES_CHART, LICENCE, SEARCH_RECORD
    for file in filter(None, (find_file(source, name) for name in names)):
        shutil.copyfile(file, folder / file.name)
