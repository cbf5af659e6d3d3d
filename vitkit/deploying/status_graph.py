"""`TrainingSet.status` as an ONNX graph, so that neither a script nor a page needs a rule of its own."""

from pathlib import Path

import torch

from ..architecture import Architecture, Task
from ..formats.graph import Graph, Value
from ..inference.habits import LEAST_DISTANCE, Habits
from ..inference.summary import Summary
from ..network import Network
from ..support.answers import STATUSES

STATUS_GRAPH = "status.onnx"


def write_status_graph(source: str | Path, model: Network, folder: Path) -> None:
    """If the model can abstain. The folder may be given away, so it holds what a push would send, and no more."""
    if known := Summary.of_model(source):
        (folder / STATUS_GRAPH).write_bytes(status_graph(known, model.config))


def status_graph(known: Summary, config: Architecture) -> bytes:
    """From one image's `logits` and `pooled` vector to its `status`, an index into `STATUSES`."""
    g = Graph()
    logits, pooled = g.input("logits", (1, config.num_labels)), g.input("pooled", (1, config.pooled_width))
    is_sure = g("GreaterOrEqual", _confidence(g, logits, config.task), float(known.least_confidence))
    if known.habits is not None:
        strangeness = _strangeness(g, logits, pooled, known.habits, config)
        is_sure = g("And", is_sure, g("LessOrEqual", strangeness, float(known.habits.most)))
    is_unknown = g("Greater", _distance(g, pooled, known.means), float(known.farthest))
    sure, unsure, unknown = map(float, range(len(STATUSES)))
    g.output("status", g("Where", is_unknown, unknown, g("Where", is_sure, sure, unsure)), (1,))
    return g.serialised()


def _confidence(g: Graph, logits: Value, task: Task) -> Value:
    if task is Task.MULTI_LABEL:
        return g("ReduceProd", g("Sigmoid", g("Abs", logits)))
    return g("ReduceMax", g("Softmax", logits))


def _distance(g: Graph, pooled: Value, vectors: torch.Tensor) -> Value:
    direction = g("Div", pooled, g("Max", g("ReduceL2", pooled), 1e-12))
    return g("Sub", 1.0, g("ReduceMax", g("MatMul", direction, vectors.T)))


def _strangeness(g: Graph, logits: Value, pooled: Value, habits: Habits, config: Architecture) -> Value:
    best, (above, below) = g("ArgMax", logits, axis=1, keepdims=0), habits.heights.tolist()
    if config.task is Task.MULTI_LABEL:
        gaps = g("Relu", g("Where", g("Greater", logits, 0.0), g("Sub", above, logits), g("Add", below, logits)))
    else:
        rest = g("Div", g("Sub", g("ReduceSum", logits), g("ReduceMax", logits)), config.num_labels - 1.0)
        heights, is_best = g("Sub", logits, rest), g("Equal", list(range(config.num_labels)), best)
        gaps = g("Where", is_best, g("Relu", g("Sub", above, heights)), heights)
    log_distance = g("Log", g("Max", _distance(g, pooled, habits.means), LEAST_DISTANCE))
    excess = g("Sub", g("Concat", g("ReduceL2", gaps), log_distance, axis=1), g("Gather", habits.usual, best))
    return g("Sub", g("ReduceSum", g("Mul", excess, habits.weights)), float(habits.centre))
