"""`Abstainer.statuses` as an ONNX graph, so that neither a script nor a page needs a rule of its own."""

from pathlib import Path

import numpy as np

from ..architecture import Architecture
from ..formats.graph import Graph, Value
from ..heads.abstainer import Abstainer
from ..heads.out_of_distribution import LEAST_DISTANCE, OutOfDistribution
from ..heads.tasks import MULTI_LABEL, SINGLE_LABEL
from ..inference.training_set import abstainer_of
from ..network import Network
from ..support.answers import STATUSES

STATUS_GRAPH = "status.onnx"


def write_status_graph(source: str | Path, model: Network, folder: Path) -> None:
    """If the model can abstain."""
    if abstainer := abstainer_of(source):
        (folder / STATUS_GRAPH).write_bytes(status_graph(abstainer, model.config))


def status_graph(abstainer: Abstainer, config: Architecture) -> bytes:
    """From one image's `logits` and `pooled` vector to its `status`, an index into `STATUSES`."""
    g = Graph()
    logits, pooled = g.input("logits", (1, config.num_labels)), g.input("pooled", (1, config.pooled_width))
    direction = g("Div", pooled, g("Max", g("ReduceL2", pooled), 1e-12))
    distance = g("Sub", 1.0, g("ReduceMax", g("MatMul", direction, abstainer.region.means.T)))
    best = g("ArgMax", logits, axis=1, keepdims=0)
    least_confidence = g("Gather", abstainer.least_confidence.astype(np.float32), best)
    is_sure = g("GreaterOrEqual", _CONFIDENCES[abstainer.task](g, logits), least_confidence)
    if detector := abstainer.out_of_distribution:
        is_usual = g("LessOrEqual", _score(g, logits, best, distance, detector), float(detector.threshold))
        is_sure = g("And", is_sure, is_usual)
    is_unknown = g("Greater", distance, float(abstainer.region.radius))
    sure, unsure, unknown = map(float, range(len(STATUSES)))
    g.output("status", g("Where", is_unknown, unknown, g("Where", is_sure, sure, unsure)), (1,))
    return g.serialised()


def _score(g: Graph, logits: Value, best: Value, distance: Value, detector: OutOfDistribution) -> Value:
    misfit = g("ReduceL2", _GAPS[detector.task](g, logits, best, detector))
    signals = g("Concat", misfit, g("Log", g("Max", distance, LEAST_DISTANCE)), axis=1)
    excess = g("Sub", signals, g("Gather", detector.usual.astype(np.float32), best))
    return g("Sub", g("ReduceSum", g("Mul", excess, detector.weights.astype(np.float32))), float(detector.centre))


def _single_label_gaps(g: Graph, logits: Value, best: Value, detector: OutOfDistribution) -> Value:
    classes = len(detector.counts)
    rest = g("Div", g("Sub", g("ReduceSum", logits), g("ReduceMax", logits)), classes - 1.0)
    heights, is_best = g("Sub", logits, rest), g("Equal", list(range(classes)), best)
    return g("Where", is_best, g("Relu", g("Sub", float(detector.heights[0]), heights)), heights)


def _multi_label_gaps(g: Graph, logits: Value, best: Value, detector: OutOfDistribution) -> Value:
    above, below = detector.heights.tolist()
    return g("Relu", g("Where", g("Greater", logits, 0.0), g("Sub", above, logits), g("Add", below, logits)))


_GAPS = {SINGLE_LABEL: _single_label_gaps, MULTI_LABEL: _multi_label_gaps}
_CONFIDENCES = {
    SINGLE_LABEL: lambda g, logits: g("ReduceMax", g("Softmax", logits)),
    MULTI_LABEL: lambda g, logits: g("ReduceProd", g("Sigmoid", g("Abs", logits))),
}
