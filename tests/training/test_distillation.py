import copy
import shutil

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers as hf
from helpers import COLOURS, assert_same_weights, make_photos, pairs, tiny_model, weights
from timm.models._hub import save_for_hf
from torch import nn

from vitkit import VitkitImageProcessor, VitkitTrainer
from vitkit.heads.tasks import SINGLE_LABEL
from vitkit.training.objective import class_weights, training_loss
from vitkit.training.recipe import Recipe
from vitkit.training.teacher import Teacher

NAMES = dict(enumerate(COLOURS))


class ColourTeacher(nn.Module):
    """Always right: its logits for blue, green and red are the means of those channels."""

    def __init__(self):
        super().__init__()
        self.norm, self.seen = nn.BatchNorm1d(3), []

    def forward(self, x):
        self.seen.append(x)
        return 9 * self.norm(x.mean((2, 3)).flip(1))


def arguments(folder, **changes):
    return hf.TrainingArguments(folder, **{"save_strategy": "no", "max_steps": 2, "learning_rate": 3e-3} | changes)


@pytest.mark.parametrize("kind", ["hard", "soft"])
def test_loss_follows_the_formula_and_each_head_has_its_own_term(kind):
    first, second, teacher = (torch.randn(6, 4, requires_grad=True) for _ in range(3))
    labels, teacher = torch.rand(6, 4).softmax(1), teacher.detach()
    recipe = Recipe(distillation=kind, alpha=0.3, temperature=2.0, label_smoothing=0.1)
    supervised = 0.7 * F.cross_entropy(first, labels, label_smoothing=0.1)
    soft = 4 * F.kl_div((second / 2).log_softmax(1), (teacher / 2).softmax(1), reduction="batchmean")
    taught = 0.3 * (soft if kind == "soft" else F.cross_entropy(second, teacher.argmax(1)))
    loss = training_loss((first, second), labels, torch.ones(6, 1), teacher, recipe)
    torch.testing.assert_close(loss, supervised + taught)
    expected = *torch.autograd.grad(supervised, first), *torch.autograd.grad(taught, second)
    torch.testing.assert_close(torch.autograd.grad(loss, (first, second)), expected)


def test_class_weights_give_the_mean_of_the_class_means():
    logits, ids = torch.randn(8, 2), torch.tensor([0] * 6 + [1] * 2)
    weights = class_weights(ids.numpy(), 2, SINGLE_LABEL)
    loss = training_loss((logits, None), F.one_hot(ids).float(), torch.ones(8, 1), None, Recipe(), weights)
    torch.testing.assert_close(loss, (F.cross_entropy(logits[:6], ids[:6]) + F.cross_entropy(logits[6:], ids[6:])) / 2)


def test_teacher_sees_the_students_images_in_its_own_form_and_is_left_alone(tmp_path):
    network, student, seen = ColourTeacher().train(), tiny_model(id2label=NAMES), []
    before, own = copy.deepcopy(network.state_dict()), VitkitImageProcessor(24, image_mean=[0] * 3, image_std=[2] * 3)
    student.register_forward_pre_hook(lambda _, args, kwargs: seen.append(kwargs["pixel_values"]), with_kwargs=True)
    trainer = VitkitTrainer(student, arguments(tmp_path), None, pairs(16), teacher=Teacher(network, own), recipe="deit")
    trainer.train()
    trainer.save_model()
    expected = F.interpolate((seen[-1] + 1) / 2, (24, 24), mode="bicubic", antialias=True) / 2
    torch.testing.assert_close(network.seen[-1], expected, atol=1e-5, rtol=0)
    assert_same_weights(network.state_dict(), before)
    assert all(p.grad is None for p in network.parameters())
    assert weights(tmp_path).keys() == tiny_model(use_distillation_token=True).state_dict().keys()


def test_classes_are_matched_by_name():
    network, x = tiny_model(id2label={0: "red", 1: "other", 2: "blue", 3: "green"}), torch.randn(2, 3, 16, 16)
    (teacher := Teacher(network)).prepare(network.image_processor, list(COLOURS), x.device, None, None)
    torch.testing.assert_close(teacher(x), network(x).logits[:, [2, 3, 0]])
    with pytest.raises(ValueError, match="other classes"):
        teacher.prepare(network.image_processor, ["a", "b", "c", "d"], x.device, None, None)


def test_unlabelled_images_are_learnt_from_the_teacher(tmp_path):
    labelled = [pair for pair in pairs(6) if pair[1] == 0]  # No green or red image has a label.
    options = {"unlabelled": [image for image, _ in pairs(30)], "recipe": Recipe()}
    args = arguments(tmp_path, max_steps=25)
    trainer = VitkitTrainer(tiny_model(0), args, None, labelled, pairs(9), teacher=ColourTeacher(), **options)
    trainer.train()
    assert trainer.evaluate()["eval_accuracy"] == trainer.teacher.accuracy == 1
    with pytest.raises(ValueError, match="has no label"):
        VitkitTrainer(tiny_model(), args, None, labelled, **options).train()


def test_without_a_teacher_both_heads_learn(tmp_path):
    model = tiny_model(0, use_distillation_token=True)
    VitkitTrainer(model, arguments(tmp_path, max_steps=25), None, pairs(24), recipe=Recipe()).train()
    output = model.eval()(**model.image_processor([image for image, _ in pairs(6)], return_tensors="pt"))
    assert output.cls_logits.argmax(1).tolist() == output.distillation_logits.argmax(1).tolist() == [0, 1, 2] * 2


@pytest.mark.parametrize("library", ["transformers", "timm", pytest.param("real", marks=pytest.mark.pretrained)])
def test_convnet_with_other_classes_gets_a_head(cli, tmp_path, photos, base, library):
    teacher = "microsoft/resnet-50" if library == "real" else tmp_path / "teacher"
    torch.manual_seed(0)
    if library == "transformers":
        hf.ResNetForImageClassification(hf.ResNetConfig(hidden_sizes=[16], depths=[1], num_labels=3)).save_pretrained(
            teacher
        )
        hf.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained(teacher)
    elif library == "timm":
        save_for_hf(timm.create_model("test_resnet", num_classes=5), teacher, safe_serialization=True)
    extra = shutil.copytree(photos / "red", tmp_path / "extra", ignore=shutil.ignore_patterns("??.png"))
    flags = "--model", base, "--teacher", teacher, "--epochs", 1, "--unlabelled", extra, "--distillation", "soft"
    result = cli("train", make_photos(tmp_path / "few", 7), "--output", tmp_path / "out", *flags)
    assert result["teacher_accuracy"] == 1 and "teacher's validation accuracy: 100.0%" in cli.err
    assert "distillation_classifier.weight" in weights(tmp_path / "out")


@pytest.mark.parametrize(("mean", "std"), [([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), ([0] * 3, [1] * 3)])
def test_teacher_gets_true_pixels_from_rows_that_were_normalised_otherwise(tmp_path, mean, std):
    def rows(mean, std):
        processor = VitkitImageProcessor(16, image_mean=mean, image_std=std)
        return [{"pixel_values": processor(image, "pt").pixel_values[0], "labels": 0} for image, _ in pairs(1) * 8]

    network = ColourTeacher()
    options = {"teacher": Teacher(network, VitkitImageProcessor(16, image_std=[2] * 3)), "recipe": Recipe()}
    trainer = VitkitTrainer(tiny_model(), arguments(tmp_path), None, rows(mean, std), **options)
    trainer.train()
    torch.testing.assert_close(network.seen[-1][0], rows([0.5] * 3, [2] * 3)[0]["pixel_values"], atol=1e-5, rtol=0)
    assert trainer.model.image_processor.image_mean == mean
    with pytest.raises(ValueError, match="pass processing_class"):
        VitkitTrainer(tiny_model(), arguments(tmp_path), None, rows([0.13] * 3, [0.31] * 3), **options)
