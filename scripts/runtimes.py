"""ONNX Runtime and OpenVINO as peers. Each gives a function from uint8 pixels to logits."""

from concurrent.futures import ThreadPoolExecutor

import torch

from vitkit.formats.runtime import import_onnxruntime, import_openvino
from vitkit.support.machine import cores


def onnx_runtime(graph, processor, image_per_core):
    runtime, (offset, gain) = import_onnxruntime(), processor.normalisation()
    options, pool = runtime.SessionOptions(), ThreadPoolExecutor(cores())
    options.intra_op_num_threads = 1 if image_per_core else cores()
    session = runtime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])

    def run(x):
        return torch.from_numpy(session.run(None, {"pixel_values": x.numpy() * gain + offset})[0])

    return (lambda x: torch.cat(list(pool.map(run, x.split(1))))) if image_per_core else run


def openvino(graph, processor, precision, batch, image_per_core):
    """With every shape fixed, which is its fastest. A short last batch is filled up."""
    runtime, (offset, gain) = import_openvino(), processor.normalisation()
    core = runtime.Core()
    model, batch = graph if isinstance(graph, runtime.Model) else core.read_model(graph), 1 if image_per_core else batch
    model.reshape([batch, processor.num_channels, *processor.output_size])
    settings = {"INFERENCE_PRECISION_HINT": precision, "NUM_STREAMS": cores() if image_per_core else 1}
    queue = runtime.AsyncInferQueue(core.compile_model(model, "CPU", settings | {"INFERENCE_NUM_THREADS": cores()}))
    queue.set_callback(lambda request, logits: logits.copy_(torch.from_numpy(request.get_output_tensor(0).data)))

    def run(x):
        padded = x[torch.arange(len(x) + -len(x) % batch) % len(x)]
        logits = torch.empty(len(padded), model.output(0).shape[1])
        for pixels, place in zip(padded.split(batch), logits.split(batch), strict=True):
            queue.start_async([pixels.numpy() * gain + offset], place)
        queue.wait_all()
        return logits[: len(x)]

    return run
