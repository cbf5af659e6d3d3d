"""What the benchmark scripts share."""

import gzip
import io
import json
import os
import platform
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image

from vitkit.support.machine import cores, pick_device


def hardware() -> str:
    info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    cpu = next((line.split(":")[1].strip() for line in info.splitlines() if "model name" in line), platform.processor())
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return f"{cores()} cores of {cpu}{gpu}, torch {torch.__version__}"


# Linux counts a parent's size at the fork into its child's peak, so a small launcher stands between the two.
_LAUNCHER = (
    "import resource, subprocess, sys; code = subprocess.call(sys.argv[1:]);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(code)"
)


def measure(*arguments: object, **variables: str) -> dict:
    """Run Python with the arguments; return the JSON on its last line, its seconds and its peak memory."""
    start = time.perf_counter()
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"TQDM_DISABLE": "1"} | variables)
    if done.returncode:
        raise SystemExit(f"{' '.join(map(str, arguments))} failed:\n{done.stderr[-3000:]}")
    *_, result, peak = done.stdout.splitlines()
    unit = 1e9 if sys.platform == "darwin" else 1e9 / 1024
    return {"seconds": time.perf_counter() - start, "peak_gb": int(peak) / unit} | json.loads(result)


def read_parquet(path: Path) -> tuple[list[bytes], list[int], list[str]]:
    """Encoded images, class ids and class names, without `datasets`."""
    table = pq.read_table(path)
    names = json.loads(table.schema.metadata[b"huggingface"])["info"]["features"]["label"]["names"]
    return [cell["bytes"] for cell in table["image"].to_pylist()], table["label"].to_pylist(), names


def write_folder(parquet: Path, folder: Path, per_class: int, skip: int = 0) -> Path:
    """Images `skip` to `skip + per_class` of each class, as a folder of class folders."""
    images, labels, names = read_parquet(parquet)
    seen = Counter()
    for image, label in zip(images, labels, strict=True):
        seen[label] += 1
        if skip < seen[label] <= skip + per_class:
            (folder / names[label]).mkdir(parents=True, exist_ok=True)
            (folder / names[label] / f"{seen[label]}.jpg").write_bytes(image)
    return folder


def read_arrays(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    """(images, height, width, channels) pixels and class ids, from Parquet or from MNIST's own file format."""
    if (folder / f"{split}.parquet").exists():
        images, labels, _ = read_parquet(folder / f"{split}.parquet")
        return np.stack([Image.open(io.BytesIO(image)).convert("RGB") for image in images]), np.array(labels)
    stem = "train" if split == "train" else "t10k"
    pixels = np.frombuffer(gzip.decompress((folder / f"{stem}-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16)
    labels = np.frombuffer(gzip.decompress((folder / f"{stem}-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8)
    return pixels.reshape(-1, 28, 28, 1).copy(), labels.astype(np.int64)


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def set_names(sets: Path) -> list[str]:
    return sorted(file.name.removesuffix("-few.csv") for file in sets.glob("*-few.csv"))


def draw(folder: Path, per_class: int, seed: int) -> tuple[list[tuple[Path, str]], list[tuple[Path, str]]]:
    """(file, class) pairs drawn from class folders, and those left over. A larger draw holds every smaller one."""
    drawn, left_over = [], []
    for subfolder in sorted(folder.resolve().iterdir()):
        pairs = [(file, subfolder.name) for file in sorted(subfolder.iterdir())]
        random.Random(seed).shuffle(pairs)
        drawn += pairs[:per_class]
        left_over += pairs[per_class:]
    return drawn, left_over


def cached_answers(model: Path, source: Path, precision=None):
    """A frozen-backbone model's answers for the last split of the data, from the feature cache, and that split."""
    from vitkit.data.audit import audit, require_readable
    from vitkit.data.sources import load_data
    from vitkit.features.encoder import Encoder
    from vitkit.features.probing import answers_for
    from vitkit.formats.opening import open_model

    data = load_data(source)
    name = list(data.splits)[-1]
    data.splits = {name: data.splits[name]}
    require_readable(data, audit(data), skip=False)
    split = data.splits[name]
    opened = open_model(model, as_transformers=True)
    return answers_for(opened, Encoder(opened, pick_device(), precision), split, "testing"), split
