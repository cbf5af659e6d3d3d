"""Ways that people load a saved model. test_saved_models.py runs this file, and judges what it prints.

Each case runs in a process of its own, forked before any model's code has been imported.
"""

import json
import os
import sys
import traceback
from pathlib import Path

if sys.argv[2] == "no":
    sys.modules["vitkit"] = None
if "OLDER_LIBRARIES" in os.environ:  # The installed versions of these do not work beside the older ones.
    sys.modules["kernels"] = sys.modules["datasets"] = None

import torch
import transformers as hf
from transformers import AutoConfig, AutoImageProcessor, AutoModel, AutoModelForImageClassification, pipeline

if sys.argv[2] == "imported":
    import vitkit  # noqa: F401

TRUST = {"trust_remote_code": True}
IMAGE = "image.png"


def scores_of(model, processor):
    scores = model(**processor(IMAGE, return_tensors="pt")).logits.softmax(1)[0].tolist()
    return {model.config.id2label[i]: score for i, score in enumerate(scores)}


def classify(source, **options):
    answer = pipeline("image-classification", model=source, **TRUST, **options)(IMAGE)
    return {each["label"]: each["score"] for each in answer}


def auto(source, **options):
    where = {name: options[name] for name in options.keys() & {"revision", "subfolder", "local_files_only"}}
    model = AutoModelForImageClassification.from_pretrained(source, **TRUST, **options)
    return scores_of(model, AutoImageProcessor.from_pretrained(source, **TRUST, **where))


def adapted(source):
    """An adapter's folder need not hold a processor."""
    model = AutoModelForImageClassification.from_pretrained(source, **TRUST)
    return scores_of(model, model.image_processor)


def with_config(source, config_source=None):
    return auto(source, config=AutoConfig.from_pretrained(config_source or source, **TRUST))


def with_config_and_no_trust(source):
    """transformers would choose its own ViT by the config's class name."""
    model = AutoModelForImageClassification.from_pretrained(source, config=AutoConfig.from_pretrained(source, **TRUST))
    return scores_of(model, model.image_processor)


def encoders(source):
    """The headless classes and the feature pipeline, judged through the classifier's head."""
    encoder = AutoModel.from_pretrained(source, **TRUST)
    inputs = AutoImageProcessor.from_pretrained(source, **TRUST)(IMAGE, return_tensors="pt")
    output = encoder(**inputs)
    features = pipeline("image-feature-extraction", source, **TRUST)(IMAGE, pool=True, return_tensors=True)
    torch.testing.assert_close(features, output.pooler_output)
    whole = AutoModelForImageClassification.from_pretrained(source, **TRUST)
    return dict(zip(whole.config.labels, whole.classifier(features).softmax(1)[0].tolist(), strict=True))


def backbone(source):
    encoder = AutoModel.from_pretrained(source, **TRUST)
    if Path(source).is_dir():  # transformers 5 takes a folder for the name of a timm model.
        model = hf.AutoBackbone.from_config(encoder.config).eval()
        model.load_state_dict(encoder.state_dict())
    else:
        model = hf.AutoBackbone.from_pretrained(source, **TRUST)
    inputs = model.image_processor(IMAGE, return_tensors="pt")
    patches = model(**inputs).feature_maps[-1].flatten(2).transpose(1, 2)
    torch.testing.assert_close(patches, encoder(**inputs).last_hidden_state[:, 1:])
    return auto(source)


def after(first, source):
    classify(first)
    return classify(source)


def saved_again(source):
    """Trained for a step by the stock Trainer, at a rate of zero."""
    model = AutoModelForImageClassification.from_pretrained(source, **TRUST)
    rows = [{"pixel_values": model.image_processor(IMAGE, return_tensors="pt").pixel_values[0], "labels": 0}] * 2
    args = hf.TrainingArguments("saved-again", max_steps=1, learning_rate=0.0, report_to=[], disable_tqdm=True)
    trainer = hf.Trainer(model, args, train_dataset=rows, processing_class=model.image_processor)
    trainer.train()
    trainer.save_model()
    return classify("saved-again")


def saved_in(source, part, folder):
    kind = {"model": AutoModel, "config": AutoConfig, "processor": AutoImageProcessor}[part]
    kind.from_pretrained(source, **TRUST).save_pretrained(folder)


def built_in(source, name):
    getattr(hf, name).from_pretrained(source, ignore_mismatched_sizes=True)


def by_class_name(source):
    """As MLflow saves a model and finds its class again."""
    model = AutoModelForImageClassification.from_pretrained(source, **TRUST)
    model.save_pretrained("logged")
    assert not hasattr(hf, type(model).__name__)
    config = AutoConfig.from_pretrained("logged", **TRUST)
    (auto_class,) = (name for name, code in config.auto_map.items() if code.endswith(f".{config.architectures[0]}"))
    return scores_of(getattr(hf, auto_class).from_pretrained("logged", **TRUST), model.image_processor)


def in_own_process(name, arguments, options):
    reader, writer = os.pipe()
    if os.fork() == 0:
        try:
            outcome = {"scores": globals()[name](*arguments, **options)}
        except Exception:
            outcome = {"error": traceback.format_exc()[-6000:]}
        os.write(writer, json.dumps(outcome).encode())
        os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        outcome = json.load(pipe)
    os.wait()
    return outcome


hf.Trainer, hf.AutoBackbone, hf.ImageClassificationPipeline, hf.ViTModel  # noqa: B018  (imported once, for all cases)
outcomes = [in_own_process(*case) for case in json.loads(sys.argv[1])]
Path("outcomes.json").write_text(json.dumps(outcomes))
