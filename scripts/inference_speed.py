"""Inference against transformers, timm, ONNX Runtime and OpenVINO: speed, peak memory and accuracy with real weights.

    python scripts/inference_speed.py PHOTOS [--model MODEL] [--optimized DIR ...] [--plot FILE.png]
    python scripts/inference_speed.py PHOTOS --batch-sizes 256      # on a GPU; also try 1
    python scripts/inference_speed.py PHOTOS --files                # files to labels, against the pipeline or --peers
    python scripts/inference_speed.py PHOTOS --encoding             # files to features, as `train` encodes PHOTOS

MODEL is ViT-B/16, or a folder from `vitkit train`. PHOTOS is a labelled dataset in its classes, of which the last split
is used, and DIR comes from `vitkit optimize`. Each peer first finds its best settings; vitkit keeps its defaults. Each
then starts in a fresh process, and all are timed in turns on the same images.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from common import hardware, synchronize
from runtimes import onnx_runtime, openvino

from vitkit.data.preparation import prepare as prepare_data
from vitkit.data.sources import load_data
from vitkit.formats.runtime import import_onnxruntime
from vitkit.support.costs import model_costs
from vitkit.support.machine import batched, cores, fast_half_precision, keep_freed_memory, map_ahead, pick_device

VIT_BASE = "google/vit-base-patch16-224"
CUDA = torch.cuda.is_available()
RUNTIMES = "ONNX Runtime", "OpenVINO"
DTYPE = torch.bfloat16 if CUDA else torch.float32


@dataclass(frozen=True)
class Work:
    """What every process is told."""

    model: str
    photos: Path
    folder: Path
    encoding: bool

    @property
    def stock_source(self):
        """A trained model reaches transformers and timm as an export, which has only its plain head."""
        return self.model if self.model == VIT_BASE else self.folder / "transformers"

    def images(self):
        return list(load_data(self.photos).splits.values())[-1]

    def processor(self, name=""):
        from vitkit import VitkitImageProcessor

        return VitkitImageProcessor.from_pretrained(name.partition(": ")[2] or self.model)

    def pixels(self, name):
        keep_freed_memory()  # For every contender.
        processor = self.processor(name)
        file = self.folder / f"{processor.output_size}.npy"
        if not file.exists():
            np.save(file, np.stack([processor.pixels(image) for image in self.images()]))
        pixels = torch.from_numpy(np.load(file))
        return pixels.pin_memory() if CUDA else pixels


def stock_model(work):
    from transformers import AutoModelForImageClassification

    return AutoModelForImageClassification.from_pretrained(work.stock_source, dtype=DTYPE)


def prepare(work, names):
    from vitkit.formats.exporting import export_model

    if work.model != VIT_BASE and any(name.startswith("transformers") for name in names):
        export_model(work.model, "transformers", work.stock_source)
    if any(name.startswith("timm") for name in names):
        export_model(work.model, "timm", work.folder / "timm")
    if any(name.startswith(RUNTIMES) for name in names):
        prepare_onnx(work, with_int8=any("Runtime int8" in name for name in names))


def prepare_onnx(work, with_int8):
    """The model for ONNX Runtime: as it is, with its default quantisation, and per channel in 7 bits."""
    import_onnxruntime()
    from onnx import load
    from onnxruntime.quantization import quantize_dynamic

    from vitkit.formats.exporting import export_model

    exact = work.folder / "fp32.onnx"
    if work.model == VIT_BASE:
        inputs, options = (torch.zeros(2, 3, 224, 224),), {"opset_version": 20, "verbose": False}
        graph = torch.onnx.export(stock_model(work), inputs, dynamic_shapes=({0: "batch"},), **options).model_proto
    else:
        export_model(work.model, "onnx", exact)
        graph = load(exact)
    del graph.graph.value_info[:]
    exact.write_bytes(graph.SerializeToString())
    if with_int8:
        options = {"op_types_to_quantize": ["MatMul"], "per_channel": True, "reduce_range": True}
        quantize_dynamic(exact, work.folder / "int8-tuned.onnx", **options)
        quantize_dynamic(exact, work.folder / "int8.onnx")


def build(name, work, batch, image_per_core):
    """A function from uint8 pixels on the host to logits on the host."""
    device, processor = pick_device(), work.processor()
    if name.startswith("ONNX Runtime"):
        return onnx_runtime(work.folder / f"{name.split()[-1]}.onnx", processor, image_per_core)
    if name.startswith("OpenVINO"):
        return openvino(work.folder / "fp32.onnx", processor, name.split()[-1], batch, image_per_core)
    if name.startswith("vitkit"):
        from vitkit import Classifier

        _, _, source = name.partition(": ")
        precision = "bf16" if CUDA and not source else None
        engine = Classifier(source or work.model, precision=precision, compile=CUDA).engine

        def logits(x):
            return torch.from_numpy(engine(x.numpy()).logits)

        logits.batch_size = engine.batch_size
        return logits
    if name.startswith("timm"):
        import timm

        model = timm.create_model(f"local-dir:{work.folder / 'timm'}", pretrained=True).to(DTYPE)
    else:
        model = stock_model(work)
    model = model.to(device).eval()
    if "compiled" in name:
        model = torch.compile(model, mode="reduce-overhead", dynamic=False)
    offset, gain = (torch.from_numpy(each).to(device) for each in processor.normalisation())

    def forward(x):
        output = model((x.to(device, non_blocking=True) * gain + offset).to(DTYPE))
        return getattr(output, "logits", output).float().cpu()

    return forward


def build_encoder(name, work, batch, image_per_core):
    """A function from a split to features. A peer gives logits, which is the same work, and decodes ahead too."""
    if name == "vitkit":
        from vitkit.features.encoder import Encoder
        from vitkit.formats.opening import open_model

        photos = prepare_data(load_data(work.photos), compared=()).splits["train"]
        encoder = Encoder(open_model(work.model), pick_device()).suited_to(photos)
        return lambda split: list(encoder.run(split, "whole"))
    forward, processor = build(name, work, batch, image_per_core), work.processor()

    def encode(split):
        batches = batched(map_ahead(processor.pixels, split), batch)
        return torch.cat([forward(torch.from_numpy(np.stack(each))) for each in batches])

    return encode


def build_from_files(name, work, batch, image_per_core):
    if work.encoding or name.startswith(RUNTIMES):
        return build_encoder(name, work, batch, image_per_core)
    if name.startswith("vitkit"):
        from vitkit import Classifier

        options = {"precision": "bf16", "compile": True, "gpu_decode": "GPU decoding" in name} if CUDA else {}
        return Classifier(work.model, **options).predict
    from transformers import pipeline

    workers = max(cores() - 2, 0)
    return pipeline("image-classification", str(work.stock_source), dtype=DTYPE, batch_size=batch, num_workers=workers)


def rate(forward, inputs, seconds):
    start, count = time.perf_counter(), 0
    while not count or time.perf_counter() - start < seconds:
        count += len(forward(inputs))
    synchronize()
    return count / (time.perf_counter() - start)


def stolen_seconds():
    """The time for which a virtual machine's host has given its cores to others."""
    stat = Path("/proc/stat")
    return int(stat.read_text().split()[8]) / 100 if stat.exists() else 0


def undisturbed_rate(forward, inputs, seconds):
    """Stolen time hurts threads that wait for each other most, and so would flatter int8. Such a turn is retaken."""
    turns = []
    while len(turns) < 4 and (not turns or turns[-1][0] > 0.03):
        start, stolen = time.perf_counter(), stolen_seconds()
        measured = rate(forward, inputs, seconds)
        turns.append(((stolen_seconds() - stolen) / (time.perf_counter() - start) / cores(), measured))
    return min(turns)[1]


def warm_up(forward, inputs):
    for _ in range(3 if CUDA else 1):
        forward(inputs)


@torch.no_grad()
def best_settings(name, work, batch_sizes):
    """The (batch size, whether each core takes its own image) that is fastest, over three turns each."""
    pixels, settings = work.pixels(name), [(batch, False) for batch in batch_sizes]
    if name.startswith(RUNTIMES):
        settings.append((8 * cores(), True))
    trials = {each: (build(name, work, *each), pixels[: each[0]]) for each in settings}
    for forward, inputs in trials.values():
        warm_up(forward, inputs)
    turns = [{key: undisturbed_rate(*trial, 1) for key, trial in trials.items()} for _ in range(3)]
    return max(trials, key=lambda key: statistics.median(turn[key] for turn in turns))


def peak_gb():
    if CUDA:
        return torch.cuda.max_memory_allocated() / 1e9
    if (status := Path("/proc/self/status")).exists():  # Linux's getrusage would count the parent's size too.
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0]) / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


@torch.no_grad()
def serve(name, work, batch, image_per_core, files, pipe):
    """Answer the parent's requests; between them this process is idle."""
    pixels = work.pixels(name)
    forward = (build_from_files if files else build)(name, work, batch, image_per_core)
    batch = batch or getattr(forward, "batch_size", None)
    warm_up(forward, inputs := files or pixels[:batch])
    pipe.send(batch)
    while request := pipe.recv():
        if request == "time":
            pipe.send(undisturbed_rate(forward, inputs, 1.2))
        elif request == "answers":
            pipe.send(torch.cat([forward(part) for part in pixels.split(batch)]).numpy())
        else:
            pipe.send(peak_gb())


def matmul_rate():
    x = torch.randn((8192 if CUDA else 2048,) * 2, dtype=DTYPE, device=pick_device())
    times = []
    for _ in range(3):
        start = time.perf_counter()
        x @ x
        synchronize()
        times.append(time.perf_counter() - start)
    return 2 * len(x) ** 3 / min(times)


def quartiles(values):
    return np.percentile(list(values), [25, 50, 75]).round(3).tolist()


def plot(rows, title, path):
    from matplotlib.figure import Figure

    figure = Figure((7.5, 4.4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for row in rows:
        if "accuracy" in row:
            x, y, ours = row["rate"], 100 * row["accuracy"], row["name"].startswith("vitkit")
            axes.errorbar(x, y, xerr=[[x - row["low"]], [row["high"] - x]], fmt="o", color="C0" if ours else "C7")
            place = {"xytext": (-4, 7), "ha": "left"} if ours else {"xytext": (4, -14), "ha": "right"}
            place = {"xytext": (12, -3)} if row["name"].startswith(RUNTIMES) else place
            axes.annotate(row["label"], (x, y), textcoords="offset points", size=9, **place)
    axes.set(xlabel="images per second (median and quartiles)", ylabel="top-1 accuracy, %", title=title)
    low, high = axes.get_ylim()
    axes.set(xlim=(0, 1.3 * axes.get_xlim()[1]), ylim=(low - 1, high + 0.4))  # A few photos are no cliff.
    axes.grid(alpha=0.3)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--model", default=VIT_BASE)
    parser.add_argument("--peers", nargs="+", help="by default all that can run here")
    parser.add_argument("--optimized", type=Path, nargs="*", default=[])
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[256] if CUDA else [1, 4, 8])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--files", action="store_true")
    parser.add_argument("--encoding", action="store_true")
    parser.add_argument("--no-accuracy", action="store_true")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    from vitkit import ViTConfig

    config = ViTConfig.from_pretrained(args.model)
    shape = config.hidden_size, config.num_hidden_layers, config.intermediate_size, config.num_labels
    if args.files:
        names = [*(args.peers or ["transformers"]), "vitkit", *["vitkit, GPU decoding"] * CUDA]
    else:
        runtimes = [f"ONNX Runtime {kind}" for kind in ("fp32", "int8", "int8-tuned")] + ["OpenVINO f32"]
        if fast_half_precision(torch.device("cpu")):
            runtimes.append("OpenVINO bf16")
        others = ["timm, compiled"] if CUDA else runtimes
        timm = ["timm"] if config.pooling == "cls" else []
        peers = args.peers or ["transformers", "transformers, compiled", *timm, *others]
        names = [*peers, "vitkit", *(f"vitkit: {folder}" for folder in args.optimized)]

    with tempfile.TemporaryDirectory() as scratch:
        work = Work(args.model, args.photos, Path(scratch), args.encoding)
        context = multiprocessing.get_context("spawn")
        split, pipes, rows = work.images(), {}, {}
        labels, truth = np.array(config.labels), np.array([names[0] for names in split.labels])
        flops = model_costs(work.processor().output_size, config.patch_size, 3, *shape)["flops"]
        files = (list(split) * 10 if CUDA else list(split)[:32]) if args.files else None
        if args.encoding:
            files = split.peek(16 * cores())
        prepare(work, names)
        for name in names:
            settings = args.batch_sizes[-1], False
            if name.startswith("vitkit") and not CUDA:
                settings = None, False
            elif "compiled" in name and not CUDA:  # Each size would take minutes to compile.
                settings = rows["transformers"]["batch"], False
            elif name.startswith(RUNTIMES) or not (args.files or (CUDA and len(args.batch_sizes) == 1)):
                with ProcessPoolExecutor(1, context) as tuner:  # Its trials must not count as peak memory.
                    settings = tuner.submit(best_settings, name, work, args.batch_sizes).result()
            pipes[name], theirs = context.Pipe()
            context.Process(target=serve, args=(name, work, *settings, files, theirs)).start()
            theirs.close()
            rows[name] = {"name": name, "label": name, "batch": pipes[name].recv(), "image_per_core": settings[1]}

        def ask(name, request):
            time.sleep(0.3)  # The last contender's threads spin for a moment.
            pipes[name].send(request)
            return pipes[name].recv()

        rounds, peak_rate = [], 0
        for turn in range(args.rounds):
            rounds.append({name: ask(name, "time") for name in (names if turn % 2 else names[::-1])})
            peak_rate = max(peak_rate, matmul_rate())
        print(f"{hardware()}; matrix multiply {peak_rate / 1e9:.0f} GFLOP/s", flush=True)
        for name, row in rows.items():
            row["low"], row["rate"], row["high"] = quartiles(each[name] for each in rounds)
            peers = [peer for peer in names if not peer.startswith("vitkit")]
            row["times"] = {peer: quartiles(each[name] / each[peer] for each in rounds) for peer in peers}
            row |= {"share_of_matmul_rate": row["rate"] * flops / peak_rate, "peak_gb": ask(name, "memory")}
            # The exact peers give the answers of exact vitkit, so they are not scored.
            is_scored = name.startswith("vitkit") or name.endswith(("int8", "int8-tuned", "bf16"))
            if is_scored and not (files or args.no_accuracy):
                row["accuracy"] = float((labels[ask(name, "answers").argmax(1)] == truth).mean())
            if ": " in name:
                search = json.loads(Path(name.partition(": ")[2], "optimized.json").read_text())
                row["label"] = f"vitkit {search['chosen']}"
            pipes[name].send(None)
            print(json.dumps({k: round(v, 3) if isinstance(v, float) else v for k, v in row.items()}), flush=True)
    if args.plot:
        plot(rows.values(), args.model, args.plot)


if __name__ == "__main__":
    main()
