"""`--task regression` beside a ResNet-18 that is tuned for as long, with each one's error on the test photos.

    python scripts/regression.py SET

The set has train/labels.csv and test/labels.csv, with the columns file and value.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import timm
import timm.optim
import timm.scheduler
import torch
from common import hardware, measure
from peers import CONVNET, STARTED, steps_that_fit
from PIL import Image

import vitkit


def resnet(folder, seconds):
    """timm's recipe, with the L1 loss. The whole photo is seen, since a crop would change the amount."""
    train, test = (pd.read_csv(folder / split / "labels.csv") for split in ("train", "test"))
    model = timm.create_model(CONVNET, pretrained=True, num_classes=1)
    config = timm.data.resolve_model_data_config(model) | {"crop_pct": 1.0, "crop_mode": "squash"}
    transform = timm.data.create_transform(**config)
    pixels, test_pixels = (
        torch.stack([transform(Image.open(folder / split / file).convert("RGB")) for file in rows.file])
        for split, rows in (("train", train), ("test", test))
    )
    values, mean, spread = torch.tensor(train.value.to_numpy()).float(), train.value.mean(), train.value.std()
    steps, _ = steps_that_fit(model, 16, (time.perf_counter() - STARTED + seconds) / 60)
    optimiser = timm.optim.create_optimizer_v2(model, "adamw", lr=1e-3, weight_decay=0.05)
    schedule, start = timm.scheduler.CosineLRScheduler(optimiser, steps, warmup_t=steps // 10), time.perf_counter()
    for step in range(steps):
        schedule.step(step)
        rows = torch.randperm(len(values))[:16]
        batch = pixels[rows].flip([axis for axis in (2, 3) if torch.rand(()) < 0.5])
        (model(batch)[:, 0] - (values[rows] - mean) / spread).abs().mean().backward()
        optimiser.step()
        optimiser.zero_grad()
    seconds = time.perf_counter() - start
    with torch.no_grad():
        said = torch.cat([model.eval()(batch)[:, 0] for batch in test_pixels.split(16)]) * spread + mean
    said = said.clamp(values.min(), values.max()).numpy()
    return {"seconds": seconds, "mae": abs(said - test.value).mean(), "rounded": abs(said.round() - test.value).mean()}


def main(folder):
    torch.manual_seed(0)
    print(hardware())
    with tempfile.TemporaryDirectory() as work:
        command = "-m", "vitkit", "train", folder, "--task", "regression", "--output", f"{work}/model", "--json"
        seconds = measure(*command, VITKIT_CACHE=f"{work}/cache")["seconds"]
        errors = vitkit.evaluate(f"{work}/model", folder).errors
    ours = {"seconds": seconds, "mae": errors.mae, "median": errors.median_mae, "coverage": errors.coverage}
    print(json.dumps({"vitkit": ours, CONVNET: resnet(folder, seconds)}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
