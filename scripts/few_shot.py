"""Thirty CIFAR-10 images per class: how accurate, how soon, and in how much memory.

    python scripts/few_shot.py stock CIFAR_PARQUET_FOLDER        # no flags, against the usual Trainer recipe
    python scripts/few_shot.py thumbnails CIFAR_PARQUET_FOLDER   # no flags, against the usual backbone
    python scripts/few_shot.py methods CIFAR_PARQUET_FOLDER      # head, lora and full
    python scripts/few_shot.py backbones CIFAR_PARQUET_FOLDER    # what the default should be
    python scripts/few_shot.py full CIFAR_PARQUET_FOLDER --per-class 5000 --scored 1000    # ViT-B, for a GPU

Time is that of the whole training process, with the weights already downloaded. `backbones` makes a choice, so it
scores on other training images; the rest score on test images.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

from common import hardware, measure, write_folder
from huggingface_hub import snapshot_download

STOCK_MODEL = "google/vit-base-patch16-224-in21k"
BACKBONES = "facebook/dinov2-small", "facebook/dinov2-base", STOCK_MODEL
JOBS = {  # None is the stock recipe
    "stock": {"stock Trainer": None, "vitkit, no flags": []},
    "thumbnails": {"no flags": [], "SigLIP 2": ["--model", "google/siglip2-base-patch16-224"]},
    "methods": {method: ["--method", method] for method in ("head", "lora", "full")},
    "backbones": {name: ["--model", name, "--method", "head"] for name in BACKBONES},
    "full": {"stock Trainer": None, "vitkit": ["--model", STOCK_MODEL, "--method", "full", "--epochs", "3"]},
}


def stock_recipe(data, output):
    """transformers' ViT-B/16 for 3 epochs, as its image-classification tutorials do it."""
    import torch
    from datasets import load_dataset
    from transformers import AutoImageProcessor, AutoModelForImageClassification, Trainer, TrainingArguments

    from vitkit.support.machine import cores

    dataset, cuda = load_dataset("imagefolder", data_dir=str(data), split="train"), torch.cuda.is_available()
    processor = AutoImageProcessor.from_pretrained(STOCK_MODEL)
    names = dict(enumerate(dataset.features["label"].names))
    model = AutoModelForImageClassification.from_pretrained(STOCK_MODEL, id2label=names)
    dataset.set_transform(lambda rows: {**processor(rows["image"], return_tensors="pt"), "labels": rows["label"]})
    arguments = TrainingArguments(
        output,
        num_train_epochs=3,
        learning_rate=2e-4,
        per_device_train_batch_size=16,
        remove_unused_columns=False,
        save_strategy="no",
        bf16=cuda,
        dataloader_num_workers=max(cores() - 2, 0) if cuda else 0,
    )
    trainer = Trainer(model, arguments, train_dataset=dataset, processing_class=processor)
    trainer.train()
    trainer.save_model()
    print(json.dumps({}))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--per-class", type=int, default=30)
    parser.add_argument("--scored", type=int, default=100, help="images per class to score on")
    parser.add_argument("--stock-output", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.stock_output:
        return stock_recipe(args.data, args.stock_output)

    for name in BACKBONES if args.job == "backbones" else (BACKBONES[0], STOCK_MODEL):
        snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "README.md"])
    print(hardware(), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        photos = write_folder(args.data / "train.parquet", Path(scratch, "photos"), args.per_class)
        source, skip = ("train", args.per_class) if args.job == "backbones" else ("test", 0)
        scored = write_folder(args.data / f"{source}.parquet", Path(scratch, "scored"), args.scored, skip)
        first = None
        for i, (name, flags) in enumerate(JOBS[args.job].items()):
            output = Path(scratch, f"model-{i}")
            os.environ["VITKIT_CACHE"] = str(Path(scratch, f"cache-{i}"))
            if flags is None:
                run = measure(__file__, args.job, photos, "--stock-output", output)
            else:
                run = measure("-m", "vitkit", "train", photos, "--output", output, "--json", *flags)
            scores, first = measure("-m", "vitkit", "evaluate", output, scored, "--json"), first or run["seconds"]
            low, high = scores["accuracy_interval"]
            print(
                f"{name}: {scores['accuracy']:.1%} ({low:.1%} to {high:.1%}) on {scores['count']} images, "
                f"{run['seconds']:.0f} s ({first / run['seconds']:.2f}x as soon as the first), {run['peak_gb']:.2f} GB",
                flush=True,
            )


if __name__ == "__main__":
    main()
