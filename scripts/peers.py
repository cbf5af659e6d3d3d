"""Other ways to train on a folder of photos, each as its own tutorial does, for about a given time.

    python scripts/peers.py fastai|timm|resnet50|trainer|sklearn MANIFEST MINUTES

The manifest has the columns file, label and split. Prints the test answers and accuracy, and the seconds from the start
of the process to a trained model. timm's schedule follows the clock, in bf16 where the CPU has it. For fastai and
`Trainer`, a short probe of the machine's speed sets the length of the schedule, and is not counted.
`sklearn` is logistic regression on the frozen default backbone, and takes the time that it needs.
"""

import time

STARTED = time.perf_counter()

import json  # noqa: E402
import sys  # noqa: E402
import tempfile  # noqa: E402
from functools import partial  # noqa: E402
from pathlib import Path  # noqa: E402

import numpy as np  # noqa: E402
import pandas as pd  # noqa: E402
import torch  # noqa: E402
from PIL import Image  # noqa: E402

CONVNET = "resnet18.tv_in1k"  # torchvision's weights, as in fastai's tutorial; a1_in1k fine-tunes far worse
SIGLIP = "google/siglip2-base-patch16-224"
VIT = "google/vit-base-patch16-224-in21k"


def steps_that_fit(model, batch_size, minutes):
    """Training steps at 224 px in the time that is left. Also returns how long it took to find out."""
    start, pixels = time.perf_counter(), torch.randn(batch_size, 3, 224, 224)
    state = {name: value.clone() for name, value in model.state_dict().items()}
    for _ in range(2):
        before = time.perf_counter()
        output = model(pixels)
        getattr(output, "logits", output).sum().backward()
    step = time.perf_counter() - before
    model.load_state_dict(state)
    model.zero_grad()
    return max(1, round((60 * minutes - (start - STARTED)) / step)), time.perf_counter() - start


def fastai(train, test, classes, minutes):
    from fastai.vision.all import ImageDataLoaders, Resize, aug_transforms, vision_learner

    options = {"item_tfms": Resize(224), "batch_tfms": aug_transforms(), "bs": 16, "seed": 0, "num_workers": 0}
    loaders = ImageDataLoaders.from_df(train[["file", "label"]], "/", **options)
    learner = vision_learner(loaders, CONVNET)
    learner.unfreeze()
    steps, probing = steps_that_fit(learner.model, 16, minutes)
    with learner.no_bar(), learner.no_logging():
        learner.fine_tune(max(1, round(steps / len(loaders.train)) - 1))
        seconds = time.perf_counter() - STARTED - probing
        scores, _ = learner.get_preds(dl=loaders.test_dl(test[["file"]]))
    return scores[:, [loaders.vocab.o2i[name] for name in classes]], seconds


def timm(train, test, classes, minutes, name=CONVNET, rate=1e-3):
    import timm.optim
    import timm.scheduler

    model = timm.create_model(name, pretrained=True, num_classes=len(classes))
    config = timm.data.resolve_model_data_config(model)
    augment, centre = (timm.data.create_transform(**config, is_training=on) for on in (True, False))
    model.to(memory_format=torch.channels_last)
    optimiser = timm.optim.create_optimizer_v2(model, "adamw", lr=rate, weight_decay=0.05)
    began, generator = time.perf_counter(), np.random.default_rng(0)
    length = round(STARTED + 60 * minutes - began)
    schedule = timm.scheduler.CosineLRScheduler(optimiser, length, warmup_t=length // 10)  # In seconds.
    while (elapsed := time.perf_counter() - began) < length:
        schedule.step(elapsed)
        rows = train.sample(16, random_state=generator)
        pixels = torch.stack([augment(Image.open(file).convert("RGB")) for file in rows.file])
        labels = torch.tensor([classes.index(label) for label in rows.label])
        with torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported()):
            logits = model(pixels.to(memory_format=torch.channels_last))
        torch.nn.functional.cross_entropy(logits.float(), labels, label_smoothing=0.1).backward()
        optimiser.step()
        optimiser.zero_grad()
    seconds = time.perf_counter() - STARTED
    with torch.no_grad():
        model.eval()
        logits = torch.cat([model(centre(Image.open(file).convert("RGB"))[None]) for file in test.file])
    return logits.softmax(1), seconds


def trainer(train, test, classes, minutes):
    import datasets
    from transformers import AutoImageProcessor, AutoModelForImageClassification, Trainer, TrainingArguments

    processor = AutoImageProcessor.from_pretrained(VIT)
    model = AutoModelForImageClassification.from_pretrained(VIT, id2label=dict(enumerate(classes)))

    def transform(rows):
        pixels = processor([Image.open(file).convert("RGB") for file in rows["file"]], return_tensors="pt")
        return {**pixels, "labels": [classes.index(label) for label in rows["label"]]}

    train, test = (datasets.Dataset.from_pandas(rows).with_transform(transform) for rows in (train, test))
    steps, probing = steps_that_fit(model, 8, minutes)
    with tempfile.TemporaryDirectory() as output:
        options = {"max_steps": steps, "learning_rate": 2e-4, "remove_unused_columns": False, "save_strategy": "no"}
        stock = Trainer(model, TrainingArguments(output, **options), train_dataset=train)
        stock.train()
        seconds = time.perf_counter() - STARTED - probing
        return torch.from_numpy(stock.predict(test).predictions).softmax(1), seconds


def sklearn(train, test, classes, minutes):
    from sklearn.linear_model import LogisticRegressionCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from transformers import AutoImageProcessor, SiglipVisionModel

    processor, model = AutoImageProcessor.from_pretrained(SIGLIP), SiglipVisionModel.from_pretrained(SIGLIP)

    @torch.no_grad()
    def encoded(files):
        batches = ([Image.open(file).convert("RGB") for file in files[i : i + 8]] for i in range(0, len(files), 8))
        return torch.cat([model(**processor(each, return_tensors="pt")).pooler_output for each in batches]).numpy()

    head = make_pipeline(StandardScaler(), LogisticRegressionCV(scoring="neg_log_loss", max_iter=1000))
    head.fit(encoded(list(train.file)), [classes.index(label) for label in train.label])
    seconds = time.perf_counter() - STARTED
    return torch.from_numpy(head.predict_proba(encoded(list(test.file)))), seconds


def main(peer, manifest, minutes):
    torch.manual_seed(0)
    rows = pd.read_csv(manifest, dtype=str)
    rows["file"] = [str(Path(manifest).resolve().parent / file) for file in rows.file]
    train, test = rows[rows.split == "train"], rows[rows.split == "test"]
    resnet50 = partial(timm, name="resnet50.tv_in1k", rate=3e-4)
    run = {"fastai": fastai, "timm": timm, "resnet50": resnet50, "trainer": trainer, "sklearn": sklearn}[peer]
    classes = sorted(set(train.label))
    chances, seconds = run(train, test, classes, float(minutes))
    answers, scores = [classes[i] for i in chances.argmax(1)], chances.amax(1).tolist()
    accuracy = float((test.label == answers).mean())
    print(json.dumps({"accuracy": accuracy, "seconds": seconds, "answers": answers, "scores": scores}))


if __name__ == "__main__":
    main(*sys.argv[1:])
