"""What someone without vitkit does with the repository me/first. test_hub.py runs it against its loopback Hub."""

import sys

import torch
import transformers as hf
from datasets import load_dataset

trust = {"trust_remote_code": True}
config = hf.AutoConfig.from_pretrained("me/first", **trust)
processor = hf.AutoImageProcessor.from_pretrained("me/first", **trust)
body = hf.AutoModel.from_pretrained("me/first", **trust)
whole = hf.AutoModelForImageClassification.from_pretrained("me/first", **trust)
backbone = hf.AutoBackbone.from_pretrained("me/first", out_indices=[1], **trust)
assert all(
    type(each).__module__.startswith("transformers_modules") for each in (config, processor, body, whole, backbone)
)
inputs = processor("image.jpg", return_tensors="pt")
torch.testing.assert_close(whole.classifier(body(**inputs).pooler_output), whole(**inputs).logits)
assert backbone(**inputs).feature_maps[0].shape == (1, 32, 4, 4)
features = hf.pipeline("image-feature-extraction", "me/first", **trust)("image.jpg", pool=True, return_tensors=True)
torch.testing.assert_close(features, body(**inputs).pooler_output)

data = load_dataset("imagefolder", data_files={"train": f"{sys.argv[1]}/**"}, split="train")
data.set_transform(lambda rows: {**processor(rows["image"], return_tensors="pt"), "labels": rows["label"]})


def fine_tune(folder, checkpoint=None, **options):
    names = dict(enumerate("bgr"))
    model = hf.AutoModelForImageClassification.from_pretrained("me/first", id2label=names, drop_path_rate=0.2, **trust)
    args = hf.TrainingArguments(
        folder, max_steps=16, save_steps=8, learning_rate=3e-3, remove_unused_columns=False, **options
    )
    trainer = hf.Trainer(model, args, train_dataset=data)
    trainer.train(checkpoint)
    return model


tuned = fine_tune("during", push_to_hub=True, hub_model_id="me/during", hub_always_push=True)
resumed = fine_tune("resumed", "during/checkpoint-8")
torch.testing.assert_close(resumed.state_dict(), tuned.state_dict(), atol=0, rtol=0)
resumed.push_to_hub("me/second")
