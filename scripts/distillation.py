"""Train a small DeiT from scratch with a convnet teacher, and the same run without one.

    python scripts/distillation.py fashion /usr/share/datasets/fashion-mnist
    python scripts/distillation.py cifar CIFAR_PARQUET_FOLDER          # for a GPU

The last 5,000 training images are the validation split. With --tune the test images are never read.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
from common import hardware, read_arrays
from PIL import Image
from torch import nn
from transformers import PrinterCallback, TrainingArguments, set_seed

from vitkit import ViTConfig, ViTForImageClassification, VitkitTrainer
from vitkit.support.machine import keep_freed_memory, pick_device
from vitkit.support.presets import PRESETS
from vitkit.training.loop.augment import DRAWS, augment
from vitkit.training.recipe import RECIPES

FASHION = RECIPES["quick"].changed(epochs=8, muon=True, batch_size=256, learning_rate=5e-3, flip=False)
CIFAR = RECIPES["small-data"].changed(muon=True, batch_size=512, learning_rate=3e-3)  # a first guess; use --tune
JOBS = {  # student, recipe, the teacher's stages and its epochs
    "fashion": ("deit-pico-28", FASHION, [[24], [48], [96]], 8),
    "cifar": ("deit-mini-32", CIFAR, [[64, 64], [128, 128], [256, 256]], 40),
}
HELD_OUT = 5000


def train_convnet(pixels, labels, stages, epochs, device):
    """A VGG-like teacher, in the student's normalisation. A long run gets more augmentation."""
    layers, (side, _, channels) = [], pixels.shape[1:]
    for widths in stages:
        for width in widths:
            layers += [nn.Conv2d(channels, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(True)]
            channels = width
        layers.append(nn.MaxPool2d(2))
        side //= 2
    network = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.2), nn.Linear(channels * side**2, 10))
    network.to(device, memory_format=torch.channels_last)
    x, y = torch.from_numpy(pixels).permute(0, 3, 1, 2).to(device), torch.from_numpy(labels).to(device)
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, epochs=epochs, steps_per_epoch=len(x) // 128)
    recipe = RECIPES["quick"].changed(shift=0.125 if epochs > 10 else 0.04, flip=epochs > 10)
    for _ in range(epochs):
        for rows in torch.randperm(len(x))[: len(x) // 128 * 128].view(-1, 128):
            batch = augment(x[rows], torch.ones(128).numpy(), torch.rand(128, DRAWS).numpy(), x.shape[2:], recipe)
            nn.functional.cross_entropy(network(batch / 127.5 - 1), y[rows], label_smoothing=0.05).backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
    return network.eval()


def pairs(pixels, labels):
    return [(Image.fromarray(image.squeeze()), int(label)) for image, label in zip(pixels, labels, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tune", type=json.loads, metavar="JSON", help="recipe changes to try on validation")
    parser.add_argument("--epochs", type=int, help="of the student")
    args = parser.parse_args()
    keep_freed_memory()
    preset, recipe, stages, teacher_epochs = JOBS[args.job]
    recipe, device = recipe.changed(**{"epochs": args.epochs or recipe.epochs} | (args.tune or {})), pick_device()
    pixels, labels = read_arrays(args.data, "train")
    everything = pairs(pixels, labels)
    test = None if args.tune is not None else read_arrays(args.data, "test")
    print(hardware(), flush=True)

    set_seed(0)
    start = time.perf_counter()
    convnet = train_convnet(pixels[:-HELD_OUT], labels[:-HELD_OUT], stages, teacher_epochs, device)
    result = {"run": "teacher", "minutes": (time.perf_counter() - start) / 60}
    if test:
        with torch.no_grad():
            batches = torch.from_numpy(test[0]).permute(0, 3, 1, 2).split(250)
            predicted = torch.cat([convnet(batch.to(device) / 127.5 - 1).argmax(1).cpu() for batch in batches])
        result["test"] = float((predicted.numpy() == test[1]).mean())
    print(json.dumps(result), flush=True)

    for name, teacher in ("with teacher", convnet), ("no teacher", None):
        set_seed(0)
        start = time.perf_counter()
        model = ViTForImageClassification(ViTConfig(**PRESETS[preset], num_channels=pixels.shape[3], num_labels=10))
        with tempfile.TemporaryDirectory() as scratch:
            arguments = TrainingArguments(
                scratch,
                **recipe.schedule(),
                per_device_train_batch_size=recipe.batch_size,
                per_device_eval_batch_size=250,
                bf16=device.type == "cuda",
                torch_compile=device.type == "cuda",
                save_strategy="no",
                logging_strategy="no",
                disable_tqdm=True,
            )
            train, held_out = everything[:-HELD_OUT], everything[-HELD_OUT:]
            trainer = VitkitTrainer(model, arguments, None, train, held_out, teacher=teacher, recipe=recipe)
            trainer.remove_callback(PrinterCallback)
            trainer.train()
        result = {"run": name, "parameters": model.num_parameters(), "minutes": (time.perf_counter() - start) / 60}
        result["validation"] = trainer.evaluate()["eval_accuracy"]
        if test:
            result["test"] = trainer.evaluate(pairs(*test))["eval_accuracy"]
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
