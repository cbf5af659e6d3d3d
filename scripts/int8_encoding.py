"""What a head loses by learning from int8 features, in place of those in floats.

    python scripts/int8_encoding.py DATA [DATA ...]

Each DATA has a train and a test split. Heads are fitted to all of the first, and to three draws of ten images a class.
All are scored on the same features of the test photos, in floats.
"""

import argparse
from pathlib import Path

import numpy as np
from common import hardware

from vitkit.data.preparation import prepare
from vitkit.data.sources import load_data
from vitkit.features.backbones import default_backbone
from vitkit.features.encoder import Encoder
from vitkit.features.probing import HeadData, Probe
from vitkit.heads.tasks import SINGLE_LABEL
from vitkit.reviewing.findings import encoder_for


def gains(source, model):
    """In points, for each draw."""
    data = load_data(source)
    prepared = prepare(data, compared=["train"])
    train, test = prepared.grouped("train"), prepared.splits["test"]
    in_floats = encoder_for(model, data, "cpu")
    in_int8 = Encoder(in_floats.backbone, "cpu", "int8")
    features, labels = in_floats.encode(test, with_patches=True), SINGLE_LABEL.labels(test, data.classes)

    def accuracy(encoder, images):
        head = Probe.fit(encoder, HeadData(images, data.classes, SINGLE_LABEL)).head
        return 100 * SINGLE_LABEL.accuracy(head.decision_function(features), labels)

    draws = [train, *(train.even_sample(10 * len(data.classes), seed) for seed in range(3))]
    return [accuracy(in_int8, images) - accuracy(in_floats, images) for images in draws]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--model", default=default_backbone())
    args = parser.parse_args()
    print(hardware())
    found = []
    for source in args.data:
        found += gains(source, args.model)
        print(f"{source.name}: int8 gains", ", ".join(f"{each:.1f}" for each in found[-4:]), flush=True)
    print(f"mean {np.mean(found):.2f}, with a standard error of {np.std(found) / len(found) ** 0.5:.2f}")


if __name__ == "__main__":
    main()
