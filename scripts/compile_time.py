"""How long a ViT-B/16 that merges tokens takes to compile: as one model, and as `--compile` does it.

    python scripts/compile_time.py

Each figure is the first prediction of a fresh process. The weights are random, since they do not matter here.
"""

import json
import os
import sys
import tempfile
import time

import torch
from common import hardware, measure

MERGING = [0, 2, 6, 10, 15, 20, 24, 26, 26, 23, 18, 0]  # a third of the arithmetic


def first_prediction(how):
    from vitkit import ViTConfig, ViTForImageClassification
    from vitkit.inference.engines.pytorch import TorchEngine
    from vitkit.support.machine import pick_device

    model = ViTForImageClassification(ViTConfig(token_merging=MERGING))
    precision = "bf16" if torch.cuda.is_available() else "fp32"
    engine = TorchEngine(model, str(pick_device()), precision, compile=True)
    if how == "whole":
        for block in model.vit.encoder.blocks:
            block._compiled_call_impl = None
        model.compile(dynamic=False)
    start = time.perf_counter()
    engine(torch.randint(256, (engine.batch_size, 3, 224, 224), dtype=torch.uint8))
    print(json.dumps({"compiling": time.perf_counter() - start}))


def main():
    print(hardware(), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for title, how in ("the whole model", "whole"), ("vitkit", "blocks"), ("vitkit, cached", "blocks"):
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{scratch}/{how}"
            print(f"{title}: {measure(__file__, how)['compiling']:.0f} s", flush=True)


if __name__ == "__main__":
    first_prediction(sys.argv[1]) if sys.argv[1:] else main()
