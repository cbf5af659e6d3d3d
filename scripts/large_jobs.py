"""Large jobs: one process, the same job on Ray, and Ray's own recipe with the transformers pipeline; and peak memory.

    python scripts/large_jobs.py MODEL PHOTOS [--peer facebook/dinov2-small] [--rounds 3] [--only speed|memory]

PHOTOS is a folder, whose images are repeated if they are too few. The peer is the checkpoint that MODEL was trained
from, with a new head. Each run has a process of its own. Its steady rate leaves out the first fifth of its answers.
"""

import argparse
import io
import json
import os
import shutil
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

MEMORY_KINDS = "folder", "parquet", "manifest", "tar", "zip"


def steady_rate(arrivals: list[tuple[float, int]]) -> float:
    """From the time at which each batch of answers came, and its size."""
    total, seen = sum(count for _, count in arrivals), 0
    for moment, count in arrivals:
        seen += count
        if seen >= total / 5:
            return (total - seen) / (arrivals[-1][0] - moment)
    raise ValueError("there were no answers")


def run_ours(*arguments: str) -> None:
    from vitkit.cli import main
    from vitkit.jobs.parts import PartWriter

    arrivals, add = [], PartWriter.add

    def timed(writer, chunk):
        add(writer, chunk)
        arrivals.append((time.perf_counter(), len(chunk.table)))

    PartWriter.add = timed
    if main(["predict", *arguments]):
        raise SystemExit(1)
    print(json.dumps({"rate": steady_rate(arrivals)}))


def run_peer(model: str, photos: str, workers: str, batch_size: str) -> None:
    """As in Ray's example of batch inference with a Hugging Face ViT. It only counts its answers, and writes none."""
    from vitkit.jobs.ray_session import ray_session
    from vitkit.support.machine import cores

    threads, size = cores() // int(workers), int(batch_size)

    class ImageClassifier:
        def __init__(self):
            import torch
            from transformers import pipeline

            torch.set_num_threads(threads)
            self.classifier = pipeline("image-classification", model=model, device="cpu")

        def __call__(self, batch):
            from PIL import Image

            outputs = self.classifier([Image.fromarray(each) for each in batch["image"]], top_k=1, batch_size=size)
            return {"label": [each[0]["label"] for each in outputs], "score": [each[0]["score"] for each in outputs]}

    with ray_session("local", object_store_bytes=None) as ray:
        blocks = len(list(Path(photos).iterdir())) // size
        # Read tasks that asked for a core would wait for ever, since the workers hold them all.
        share = 0.1 * cores()
        images = ray.data.read_images(photos, mode="RGB", override_num_blocks=blocks, num_cpus=share)
        pool = ray.data.ActorPoolStrategy(size=int(workers))
        answers = images.map_batches(ImageClassifier, compute=pool, batch_size=size, num_cpus=0.9 * threads)
        batches = answers.iter_batches(batch_size=None, prefetch_batches=0)
        arrivals = [(time.perf_counter(), len(batch["label"])) for batch in batches]
    print(json.dumps({"rate": steady_rate(arrivals)}))


def speed(args: argparse.Namespace, scratch: Path) -> None:
    import numpy as np
    import pyarrow.parquet as pq
    from common import measure
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    from vitkit.data.files import walk_images
    from vitkit.formats.opening import read_processor
    from vitkit.support.machine import cores

    (photos := scratch / "photos").mkdir()
    for number, file in enumerate(islice(cycle(walk_images(args.photos, {})), args.images)):
        shutil.copy(file, photos / f"{number}{Path(file).suffix}")
    processor = AutoImageProcessor.from_pretrained(args.peer)
    pixels = processor(np.zeros((300, 400, 3), np.uint8), return_tensors="pt")["pixel_values"]
    if tuple(pixels.shape[2:]) != tuple(read_processor(args.model).output_size):
        raise SystemExit(f"{args.peer} and {args.model} take images of different sizes; give another --peer")
    processor.save_pretrained(scratch / "peer")
    AutoModelForImageClassification.from_pretrained(args.peer).save_pretrained(scratch / "peer")

    ours, peer = (
        ("ours", args.model, photos, "--device", "cpu", "--overwrite", "--output"),
        ("peer", scratch / "peer", photos),
    )
    commands = {
        "one process": (*ours, scratch / "one"),
        "--cluster local": (*ours, scratch / "ray", "--cluster", "local"),
        "Ray's recipe, a worker for each core": (*peer, cores(), 4),
        "Ray's recipe, one worker": (*peer, 1, 16),
    }
    # In turns, since a shared machine's speed wanders.
    turns = [{name: measure(__file__, *command) for name, command in commands.items()} for _ in range(args.rounds)]
    rates = {}
    print(f"| {args.images} photos | Images a second | With start-up | Each round |\n|---|---|---|---|")
    for name in commands:
        runs = [turn[name] for turn in turns]
        rates[name] = np.median([(run["rate"], args.images / run["seconds"]) for run in runs], axis=0)
        each = ", ".join(f"{run['rate']:.1f}" for run in runs)
        print(f"| {name} | {rates[name][0]:.1f} | {rates[name][1]:.1f} | {each} |")
    single, clustered, *peers = rates.values()
    print("On Ray, of one process's rate: {:.0%}, and {:.0%} with start-up".format(*clustered / single))
    print("On Ray, over the better recipe: {:.2f}x, and {:.2f}x with start-up".format(*clustered / np.max(peers, 0)))
    one, ray = (pq.read_table(scratch / name).sort_by("id").to_pydict() for name in ("one", "ray"))
    if any(one[column] != ray[column] for column in ("id", "label", "status")):
        raise SystemExit("the answers on Ray differ from the single process's")
    print(f"The answers are the same; scores differ by {np.abs(np.subtract(one['score'], ray['score'])).max():.0e}")


def write_data(kind: str, count: int, folder: Path) -> Path:
    """Tiny images, all in one folder or in one row group. In Parquet each has 1 KB more, so that holding them shows."""
    import pyarrow as pa
    import pyarrow.parquet as pq
    from PIL import Image

    Image.new("RGB", (8, 8), "red").save(image := io.BytesIO(), "PNG")
    if kind == "parquet":
        images = [image.getvalue() + os.urandom(1000) for _ in range(count)]
        pq.write_table(pa.table({"id": range(count), "image": images}), folder / "all.parquet", row_group_size=count)
        return folder / "all.parquet"
    files, names = folder / "files", [f"photo-{number}.png" for number in range(count)]
    if not files.exists():
        files.mkdir()
        for name in names:
            (files / name).write_bytes(image.getvalue())
    if kind == "manifest":
        (folder / "all.csv").write_text(
            "".join(["id,file\n", *(f"{i},files/{name}\n" for i, name in enumerate(names))])
        )
        return folder / "all.csv"
    return files if kind == "folder" else Path(shutil.make_archive(folder / "all", kind, files))


def memory(args: argparse.Namespace, scratch: Path) -> None:
    from common import measure

    from vitkit import ViTConfig, ViTForImageClassification

    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    ViTForImageClassification(ViTConfig(image_size=8, patch_size=4, **shape)).save_pretrained(scratch / "tiny")
    print("| Peak memory, MB | 20,000 images | 200,000 images |\n|---|---|---|")
    for kind in args.kinds:
        peaks = []
        for count in 20_000, 200_000:
            (folder := scratch / str(count)).mkdir(exist_ok=True)
            arguments = scratch / "tiny", write_data(kind, count, folder), "--output", folder / f"answers-{kind}"
            peaks.append(1000 * measure(__file__, "ours", *arguments, VITKIT_CACHE=str(scratch / "cache"))["peak_gb"])
        print(f"| {kind} | {peaks[0]:.0f} | {peaks[1]:.0f} |", flush=True)


def main() -> None:
    from common import hardware

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("photos")
    parser.add_argument("--peer", default="facebook/dinov2-small")
    parser.add_argument("--images", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=("speed", "memory"))
    parser.add_argument("--kinds", nargs="+", choices=MEMORY_KINDS, default=MEMORY_KINDS, help="of input, for memory")
    args = parser.parse_args()
    print(hardware())
    for part in speed, memory:
        if args.only in (None, part.__name__):
            with tempfile.TemporaryDirectory() as scratch:
                part(args, Path(scratch))


if __name__ == "__main__":
    if run := {"ours": run_ours, "peer": run_peer}.get("".join(sys.argv[1:2])):
        run(*sys.argv[2:])
    else:
        main()
