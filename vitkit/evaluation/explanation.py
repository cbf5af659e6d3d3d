"""Where a model looked: a heat map over the patches of an image."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib import colormaps
from PIL import Image
from torch import Tensor

from ..architecture import problem_type_of
from ..heads.predictions import to_scores
from ..heads.tasks import SINGLE_LABEL, task_for
from ..image_reading import read_image
from ..inference.streaming import require_finite
from ..modeling import ViTForImageClassification
from ..network import AttentionPool
from ..support.text import clean_label, first_few
from ..vit import patch_grid
from .charts import photo_row
from .similar import Photos, find_similar

COLOURS = colormaps["inferno"]
_SIDES = 448, 1024  # of the picture's longer side
_LEAST_ROW_WIDTH = 640


class Explained(NamedTuple):
    picture: Image.Image  # the image under its heat map
    heat: Tensor
    label: str
    score: float
    method: str


def heat_map(
    model: ViTForImageClassification, pixel_values: Tensor, method: str = "gradient", target: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each patch's relevance as (rows, columns), and the logits, for one (channels, height, width) image.

    Both methods follow attention through the blocks. "rollout" (Abnar and Zuidema, 2020) takes it as it is;
    "gradient" (Chefer et al., 2021) keeps the part that raises the target's logit, by default the highest one.
    """
    config, prefix = model.config, model.config.num_prefix_tokens
    with torch.enable_grad(), _keys_and_values(model) as projected:
        pixels = pixel_values[None].to(model.vit.norm.weight.device, copy=True).requires_grad_()
        encoding = model.encode(pixels, with_weights=True)
        outputs = model.answer(model.vit.pool(encoding), encoding.summaries, encoding.patches)
        logits = rising = outputs.logits[0]
        if config.quantity:  # A value that is snapped or clipped has no slope.
            rising = model.classifier(model.head_features(outputs.pooled, outputs.summaries, outputs.patches))[0]
        attentions = encoding.attentions or ()
        logit = rising[logits.argmax() if target is None else target] if method == "gradient" else None
        pooling = (
            _pooler_attention(model.vit.pooler, projected[0], encoding.sizes, prefix, logit) if projected else None
        )
        if logit is not None:
            slopes = torch.autograd.grad(logit, attentions)
            attentions = tuple(
                (weights * slope).clamp(min=0) for weights, slope in zip(attentions, slopes, strict=True)
            )

    # Row i says how much each original token has flowed into the present token i.
    flow, sizes = torch.eye(attentions[0].shape[-1]), torch.ones(attentions[0].shape[-1])
    direct = flow  # the part that merely stayed in place, which says nothing about the picture
    for weights, moves in zip(attentions, encoding.moves, strict=True):
        flow = flow + weights[0].detach().mean(0).cpu() @ flow
        if moves is not None:
            members = F.one_hot(moves[0].cpu()).T * sizes
            sizes = members.sum(1)
            flow, direct = (members / sizes[:, None] @ each for each in (flow, direct))
    read = torch.zeros(len(flow))
    if "cls" in config.pooling:
        read[0] = 1
    if config.plain_width > config.pooled_size:
        read[1] = 1
    if "mean" in config.pooling or config.reads_blocks:
        read[prefix:] = sizes[prefix:] / sizes[prefix:].sum()
    relevance = (read @ (flow - direct))[prefix:]
    if pooling is not None:  # It chooses among the patches, so here a patch's own place counts too.
        relevance = relevance + (pooling @ flow[prefix:])[prefix:]
    grid = patch_grid(pixel_values.shape[1:], config.patch_size)
    return relevance.view(grid), logits.detach().cpu()


@torch.no_grad()
def patch_scores(model: ViTForImageClassification, pixel_values: Tensor, target: int | None) -> tuple[Tensor, Tensor]:
    """As `heat_map`, for a patch head: how far each patch lies above the threshold of that defect, or else of any."""
    config = model.config
    outputs = model.outputs(pixel_values[None].to(model.vit.norm.weight.device))
    by_patch = model.patch_logits(outputs.patches)[0].cpu()
    normal = config.labels.index(config.normal_label or config.labels[0])
    defects = [i for i in range(config.num_labels) if i != normal] if target in (None, normal) else [target]
    scores = by_patch[:, defects].amax(1) - by_patch[:, normal]
    return smoothed(scores.view(patch_grid(pixel_values.shape[1:], config.patch_size))), outputs.logits[0].cpu()


def smoothed(scores: Tensor) -> Tensor:
    """Half of each is the mean of the nine around it. A defect raises its neighbours too, and chance does not."""
    return (scores + F.avg_pool2d(scores[None], 3, 1, 1, count_include_pad=False)[0]) / 2


@contextmanager
def _keys_and_values(model: ViTForImageClassification) -> Iterator[list[Tensor]]:
    """Collects those of attention pooling, if the model has it."""
    seen: list[Tensor] = []
    with ExitStack() as hooks:
        if model.config.pooling == "attention":
            hooks.enter_context(model.vit.pooler.kv.register_forward_hook(lambda _, __, output: seen.append(output)))
        yield seen


def _pooler_attention(
    pooler: AttentionPool, projected: Tensor, sizes: Tensor | None, prefix: int, logit: Tensor | None
) -> Tensor:
    """For each patch token, averaged over the heads. With a `logit`, only the part that raises it."""
    shape = -1, 2, pooler.heads, len(pooler.query) // pooler.heads
    if logit is None:
        scores = (projected.view(shape)[:, 0] * pooler.query.view(shape[2:])).sum(2) / shape[3] ** 0.5
        weights = (scores if sizes is None else scores + sizes[0, prefix:, None].log()).softmax(0)  # (patches, heads)
    else:  # A weight times its gradient equals the value that it weighs times that value's gradient.
        (slopes,) = torch.autograd.grad(logit, projected, retain_graph=True)
        weights = (projected * slopes).view(shape)[:, 1].sum(2).clamp(min=0)
    return weights.detach().mean(1).cpu()


def overlay(image: Image.Image, heat: Tensor, seen: tuple[float, ...], span: tuple[float, float]) -> Image.Image:
    """`seen` is the (left, top, right, bottom) that the model saw, as shares of the image; the rest is dimmed.

    `span` is the heat of the darkest colour, and of the brightest.
    """
    scale = min(max(max(image.size), _SIDES[0]), _SIDES[1]) / max(image.size)
    image = image.resize(
        (max(1, round(image.width * scale)), max(1, round(image.height * scale))), Image.Resampling.BICUBIC
    )
    left, top, right, bottom = (round(share * side) for share, side in zip(seen, image.size * 2, strict=True))
    box = left, top, max(right, left + 1), max(bottom, top + 1)
    levels = (heat - span[0]) / max(span[1] - span[0], 1e-20)
    smooth = Image.fromarray(levels.numpy()).resize((box[2] - left, box[3] - top), Image.Resampling.BICUBIC)
    colours = Image.fromarray(COLOURS(np.asarray(smooth).clip(0, 1), bytes=True)[..., :3])
    picture = Image.blend(image, Image.new("RGB", image.size, "white"), 0.7)
    picture.paste(Image.blend(image.crop(box), colours, 0.55), box)
    return picture


def explained(
    model: ViTForImageClassification, file: Any, method: str = "gradient", target: int | None = None
) -> Explained:
    image, processor = read_image(file, min_side=_SIDES[1], bit_depth=None), model.image_processor
    pixel_values = processor(file, return_tensors="pt").pixel_values[0]
    if model.config.patch_blocks and method != "rollout":
        method, (heat, logits) = "patches", patch_scores(model, pixel_values, target)
        usual = min(heat.median().item(), -1.0)
        span = usual, max(heat.max().item(), -usual / 2)  # An image that stays under the threshold stays dim.
    else:
        heat, logits = heat_map(model, pixel_values, method, target)
        span = heat.min().item(), heat.max().item()
    size, box = processor.geometry(*image.size)
    seen = tuple(edge / side for edge, side in zip(box, size * 2, strict=True))
    (scores,) = to_scores(require_finite(logits).numpy()[None], model.config.problem_type)
    target = int(logits.argmax()) if target is None else target
    picture = overlay(image, require_finite(heat), seen, span)
    return Explained(picture, heat, model.config.labels[target], float(scores[target]), method)


@torch.no_grad()
def with_similar(
    found: Explained, model: ViTForImageClassification, file: str, given: Photos
) -> tuple[Image.Image, list[dict[str, Any]]]:
    """The picture above the training photos that are most like the file, and a record of each."""
    picture, device = found.picture, model.vit.norm.weight.device
    pixels = model.image_processor(file, return_tensors="pt").pixel_values.to(device)
    similar = find_similar(model, device, given, model.outputs(pixels).pooled.cpu().numpy(), [(found.label,)])
    photos, (nearest,) = similar.photos, similar.nearest
    indices = sorted(index for index, _ in nearest)
    sources = dict(zip(indices, photos.select(indices), strict=True))
    images = [read_image(sources[index], min_side=_SIDES[0], bit_depth=None) for index, _ in nearest]
    labels = [list(photos.label_texts[index]) for index, _ in nearest]
    captions = [" + ".join(names) or "no label" for names in labels]
    title = "Similar training photos" if given.are_learnt else "Similar photos, not known as training photos"
    row = photo_row(images, captions, title, max(picture.width, _LEAST_ROW_WIDTH))
    whole = Image.new("RGB", (row.width, picture.height + row.height), "white")
    whole.paste(picture, ((row.width - picture.width) // 2, 0))
    whole.paste(row, (0, picture.height))
    task = task_for(problem_type_of(model.config))
    if task is SINGLE_LABEL:  # The photos may still have several labels.
        task = photos.task
    return whole, [
        {"file": photos.describe(index), "label": task.as_json(names), "similarity": similarity}
        for (index, similarity), names in zip(nearest, labels, strict=True)
    ]


def find_label(label: str, labels: list[str]) -> int:
    """By its whole name, or by one of its synonyms ("tench" for "tench, Tinca tinca")."""
    name = clean_label(label)
    found = [labels.index(name)] if name in labels else [i for i, each in enumerate(labels) if name in each.split(", ")]
    if len(found) != 1:
        choices = first_few([labels[i] for i in found] or labels)
        raise ValueError(f"--label {name!r} is not one class of the model; choose among {choices}")
    return found[0]
