"""Inference against transformers, timm and ONNX Runtime: speed, peak memory and accuracy with real weights.

    python scripts/inference_speed.py PHOTOS [--optimized DIR ...] [--plot FILE.png]
    python scripts/inference_speed.py PHOTOS --batch-sizes 256      # on a GPU; also try 1
    python scripts/inference_speed.py PHOTOS --files                # JPEG files to labels, against the pipeline

PHOTOS is a labelled dataset in ViT-B/16's classes, and DIR comes from `vitkit optimize`. Each contender lives in its
own process, picks its best batch size, and is then timed in turns with the others on the same pixels.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from common import hardware, synchronize

from vitkit.costs import model_costs
from vitkit.machine import cores, keep_freed_memory, pick_device

MODEL = "google/vit-base-patch16-224"
FLOPS = model_costs((224, 224), 16, 3, 768, 12, 3072, 1000)["flops"]
CUDA = torch.cuda.is_available()
DTYPE = torch.bfloat16 if CUDA else torch.float32


def stock_model():
    from transformers import ViTForImageClassification

    return ViTForImageClassification.from_pretrained(MODEL, dtype=DTYPE)


def prepare_onnx(work):
    """transformers' model through ONNX Runtime's own optimiser and dynamic quantisation."""
    from onnxruntime.quantization import quantize_dynamic

    inputs = (torch.zeros(2, 3, 224, 224),)
    program = torch.onnx.export(stock_model(), inputs, dynamic_shapes=({0: "batch"},), opset_version=20, verbose=False)
    graph = program.model_proto
    del graph.graph.value_info[:]
    (work / "fp32.onnx").write_bytes(graph.SerializeToString())
    options = {"op_types_to_quantize": ["MatMul"], "per_channel": True, "reduce_range": True}
    quantize_dynamic(work / "fp32.onnx", work / "int8.onnx", **options)


def build(name, work):
    """A function from uint8 pixels on the host to logits on the host."""
    device = pick_device()
    if name.startswith("ONNX Runtime"):
        from onnxruntime import InferenceSession

        session = InferenceSession(work / f"{name.split()[-1]}.onnx", providers=["CPUExecutionProvider"])
        return lambda x: torch.from_numpy(session.run(None, {"pixel_values": (x / 127.5 - 1).numpy()})[0])
    if name.startswith("vitkit"):
        from vitkit import Classifier

        _, _, source = name.partition(": ")
        return Classifier(source or MODEL, precision="bf16" if CUDA and not source else None, compile=CUDA)._engine
    if name.startswith("timm"):
        import timm

        model = timm.create_model(f"local-dir:{work / 'timm'}", pretrained=True).to(DTYPE)
    else:
        model = stock_model()
    model = torch.compile(model.to(device).eval(), mode="reduce-overhead", disable="compiled" not in name)

    def forward(x):
        output = model((x.to(device, non_blocking=True) / 127.5 - 1).to(DTYPE))
        return getattr(output, "logits", output).float().cpu()

    return forward


def build_from_files(name, batch):
    if name.startswith("vitkit"):
        from vitkit import Classifier

        options = {"precision": "bf16", "compile": True, "gpu_decode": "GPU decoding" in name} if CUDA else {}
        return Classifier(MODEL, **options).predict
    from transformers import pipeline

    workers = max(cores() - 2, 0)
    return pipeline("image-classification", MODEL, dtype=DTYPE, batch_size=batch, num_workers=workers)


@torch.no_grad()
def serve(name, work, args, files, pipe):
    """Answer the parent's requests; between them this process is idle."""
    keep_freed_memory()  # For every contender.
    pixels = torch.from_numpy(np.load(work / "pixels.npy"))
    pixels = pixels.pin_memory() if CUDA else pixels
    forward = build_from_files(name, max(args.batch_sizes)) if args.files else build(name, work)

    def rate(batch, seconds):
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < seconds:
            count += len(forward(files * 10 if CUDA else files[:32]) if args.files else forward(pixels[:batch]))
        synchronize()
        return count / (time.perf_counter() - start)

    def warmed_rate(batch):
        for _ in range(3 if CUDA else 1):
            rate(batch, 1e-3)
        return rate(batch, 1.5)

    own = getattr(forward, "batch_size", None) if not CUDA else None  # vitkit runs with its default.
    batch = max([own] if own else args.batch_sizes[-1:] if args.files else args.batch_sizes, key=warmed_rate)
    pipe.send(batch)
    while request := pipe.recv():
        if request == "time":
            pipe.send(rate(batch, 2))
        elif request == "answers":
            pipe.send(torch.cat([forward(part) for part in pixels.split(batch)]).argmax(1).numpy())
        else:
            status = Path("/proc/self/status")
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            peak = 1024 * int(status.read_text().split("VmHWM:")[1].split()[0]) if status.exists() else peak
            pipe.send((torch.cuda.max_memory_allocated() if CUDA else peak) / 1e9)


def matmul_rate():
    x = torch.randn((8192 if CUDA else 2048,) * 2, dtype=DTYPE, device=pick_device())
    times = []
    for _ in range(8):
        start = time.perf_counter()
        x @ x
        synchronize()
        times.append(time.perf_counter() - start)
    return 2 * len(x) ** 3 / min(times)


def plot(rows, path):
    from matplotlib.figure import Figure

    figure = Figure((7.5, 4.4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for row in rows:
        if "accuracy" in row:
            x, y, ours = row["rate"], 100 * row["accuracy"], row["name"].startswith("vitkit")
            axes.errorbar(x, y, xerr=[[x - row["low"]], [row["high"] - x]], fmt="o", color="C0" if ours else "C7")
            axes.annotate(row["label"], (x, y), xytext=(4, 7 if ours else -14), textcoords="offset points", size=9)
    axes.set(xlabel="images per second (median and range)", ylabel="top-1 accuracy, %", title="ViT-B/16 at 224 px")
    axes.margins(0.3)
    axes.grid(alpha=0.3)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--optimized", type=Path, nargs="*", default=[])
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[256] if CUDA else [1, 4, 8])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--files", action="store_true")
    parser.add_argument("--no-accuracy", action="store_true")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    from vitkit import ViTConfig, VitkitImageProcessor
    from vitkit.checkpoints.exporting import export_model
    from vitkit.data.sources import load_data

    split, processor = load_data(args.photos).splits["train"], VitkitImageProcessor.from_pretrained(MODEL)
    labels, truth = np.array(ViTConfig.from_pretrained(MODEL).labels), np.array([names[0] for names in split.labels])
    if args.files:
        names = ["transformers", "vitkit", *["vitkit, GPU decoding"] * CUDA]
    else:
        others = ["transformers, compiled", "timm, compiled"] if CUDA else ["ONNX Runtime fp32", "ONNX Runtime int8"]
        names = ["transformers", "timm", *others, "vitkit", *(f"vitkit: {folder}" for folder in args.optimized)]

    with tempfile.TemporaryDirectory() as scratch:
        work, context, pipes, rows = Path(scratch), multiprocessing.get_context("spawn"), {}, {}
        np.save(work / "pixels.npy", np.stack([processor.pixels(image) for image in split]))
        if not args.files:
            export_model(MODEL, "timm", work / "timm")
            if not CUDA:
                prepare_onnx(work)
        for name in names:
            pipes[name], theirs = context.Pipe()
            context.Process(target=serve, args=(name, work, args, list(split), theirs)).start()
            theirs.close()
            rows[name] = {"name": name, "label": name, "batch": pipes[name].recv()}

        def ask(name, request):
            time.sleep(0.3)  # The last contender's threads spin for a moment.
            pipes[name].send(request)
            return pipes[name].recv()

        rounds, peak_rate = [{name: ask(name, "time") for name in names} for _ in range(args.rounds)], matmul_rate()
        print(f"{hardware()}; matrix multiply {peak_rate / 1e9:.0f} GFLOP/s", flush=True)
        for name, row in rows.items():
            rates = [each[name] for each in rounds]
            row |= {"rate": statistics.median(rates), "low": min(rates), "high": max(rates)}
            peers = [peer for peer in names if not peer.startswith("vitkit")]
            row["times"] = {peer: round(statistics.median(r[name] / r[peer] for r in rounds), 3) for peer in peers}
            row |= {"share_of_matmul_rate": row["rate"] * FLOPS / peak_rate, "peak_gb": ask(name, "memory")}
            # The exact peers give transformers' answers, so only one of them is scored.
            if not (args.files or args.no_accuracy or name.startswith("timm") or name.endswith(("fp32", "compiled"))):
                row["accuracy"] = float((labels[ask(name, "answers")] == truth).mean())
            if ": " in name:
                row["label"] = (
                    "vitkit " + json.loads(Path(name.partition(": ")[2], "optimized.json").read_text())["chosen"]
                )
            pipes[name].send(None)
            print(json.dumps({k: round(v, 3) if isinstance(v, float) else v for k, v in row.items()}), flush=True)
    if args.plot:
        plot(rows.values(), args.plot)


if __name__ == "__main__":
    main()
