"""Training throughput against the peers, with the same model and augmentation on both sides.

    python scripts/training_speed.py files CIFAR_PARQUET --model vit-nano-28      # JPEGs to updates
    python scripts/training_speed.py files CIFAR_PARQUET --model vit-mini-32 --batch-size 512 --images 50000
    python scripts/training_speed.py files PHOTO_FOLDER --model vit-base --images 5000
    python scripts/training_speed.py step --model vit-base                        # the optimiser step alone

Each contender runs in its own process, in turns. Timing starts after the first update, so it leaves out
compilation but includes vitkit's one decoding of each image. The stock Trainer gets its best number of workers.
"""

import argparse
import io
import json
import statistics
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import torch
import transformers
from common import hardware, measure, read_parquet, synchronize
from PIL import Image

from vitkit import ViTConfig, ViTForImageClassification, VitkitTrainer
from vitkit.support.machine import cores, keep_freed_memory, pick_device
from vitkit.support.presets import PRESETS
from vitkit.training.recipe import RECIPES

CUDA = torch.cuda.is_available()


def build(library, shape):
    keep_freed_memory()  # For every contender.
    if library == "vitkit":
        return ViTForImageClassification(ViTConfig(**shape, num_labels=10))
    if library == "transformers":
        return transformers.ViTForImageClassification(transformers.ViTConfig(**shape, num_labels=10))
    import timm

    return timm.models.VisionTransformer(
        shape["image_size"],
        shape["patch_size"],
        num_classes=10,
        embed_dim=shape["hidden_size"],
        depth=shape["num_hidden_layers"],
        num_heads=shape["num_attention_heads"],
        mlp_ratio=shape["intermediate_size"] / shape["hidden_size"],
    )


class StockData(torch.utils.data.Dataset):
    """DeiT's own augmentation, which is timm's."""

    def __init__(self, rows, size):
        from timm.data import Mixup, create_transform

        self.rows, self.mix = rows, Mixup(0.8, 1.0, label_smoothing=0.1, num_classes=10)
        self.transform = create_transform(
            size, is_training=True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.25, re_mode="pixel"
        )

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        return self.transform(Image.open(io.BytesIO(self.rows[i][0])).convert("RGB")), self.rows[i][1]

    def collate(self, rows):
        return dict(zip(("pixel_values", "labels"), self.mix(*torch.utils.data.default_collate(rows)), strict=True))


class Clock(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step in (1, state.max_steps):
            synchronize()
            self.start = time.perf_counter() if state.global_step == 1 else self.start
            self.rate = (state.global_step - 1) * args.train_batch_size / max(time.perf_counter() - self.start, 1e-9)


def from_files(args, library, workers, compiled):
    images = (
        [p.read_bytes() for p in sorted(args.data.glob("*.jpg"))] if args.data.is_dir() else read_parquet(args.data)[0]
    )
    count = args.images // args.batch_size * args.batch_size
    rows = [(image, i % 10) for i, image in enumerate(islice(cycle(images), count))]
    model, clock = build(library, PRESETS[args.model]), Clock()
    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            scratch,
            per_device_train_batch_size=args.batch_size,
            num_train_epochs=args.epochs,
            max_grad_norm=0,
            bf16=CUDA,
            torch_compile=compiled,
            dataloader_num_workers=workers,
            dataloader_persistent_workers=workers > 0,
            remove_unused_columns=False,
            save_strategy="no",
            logging_strategy="no",
        )
        if library == "vitkit":
            recipe = RECIPES["deit"].changed(ema=0.0, repeats=1, drop_path=0.0)  # The peer has none of these.
            VitkitTrainer(model, arguments, train_dataset=rows, recipe=recipe, callbacks=[clock]).train()
        else:
            data = StockData(rows, model.config.image_size)
            transformers.Trainer(model, arguments, data.collate, data, callbacks=[clock]).train()
    return clock.rate


def step_alone(args, library, compiled):
    shape, device = PRESETS[args.model], pick_device()
    model = build(library, shape).to(device)
    optimiser, network = torch.optim.AdamW(model.parameters(), fused=True), torch.compile(model, disable=not compiled)
    x = torch.randn(args.batch_size, 3, shape["image_size"], shape["image_size"], device=device)
    y = torch.randint(10, (args.batch_size,), device=device)
    for step in range(35):
        if step == 5:
            synchronize()
            start = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16, enabled=CUDA):
            output = network(x)
            loss = torch.nn.functional.cross_entropy(getattr(output, "logits", output), y)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    synchronize()
    return 30 * args.batch_size / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", choices=("files", "step"))
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--model", choices=PRESETS, default="vit-nano-28")
    for name, default in {"batch-size": 128, "images": 4096, "epochs": 4, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        library, workers, compiled = args.one
        rate = from_files(args, *args.one) if args.work == "files" else step_alone(args, library, compiled)
        print(json.dumps({"rate": rate} | ({"peak_gb": torch.cuda.max_memory_allocated() / 1e9} if CUDA else {})))
        return

    modes = (False, True) if CUDA else (False,)
    if args.work == "files":
        peers = [
            ("transformers", n, mode) for n in ([cores() - 2] if cores() > 4 else range(cores() + 1)) for mode in modes
        ]
    else:
        peers = [(library, 0, mode) for library in ("transformers", "timm") for mode in modes]
    runs = {contender: [] for contender in [*peers, ("vitkit", 0, CUDA)]}
    for _ in range(args.rounds):
        for contender, results in runs.items():
            results.append(measure(*sys.argv, "--one", json.dumps(contender)))
    rates = {contender: [run["rate"] for run in results] for contender, results in runs.items()}
    best = max(statistics.median(rates[peer]) for peer in peers)
    print(hardware())
    for (library, workers, compiled), each in rates.items():
        print(
            f"{library}, {workers} workers{', compiled' * compiled}: {statistics.median(each):.0f} img/s "
            f"({min(each):.0f} to {max(each):.0f}), {statistics.median(each) / best:.2f}x the best peer, "
            f"peak {max(run['peak_gb'] for run in runs[library, workers, compiled]):.2f} GB"
        )


if __name__ == "__main__":
    main()
