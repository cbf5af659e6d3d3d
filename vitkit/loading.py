"""Fit a checkpoint's tensors to the model that was asked for, and account for every one of them."""

from collections import Counter

import torch
from torch import Tensor

from .configuration import ViTConfig
from .repository import State
from .vit import patch_grid, resize_positions

SUMMARY_HEAD = "summary_classifier."
HEADS = ("classifier.", "distillation_classifier.", SUMMARY_HEAD)
_EMBEDDINGS = "encoder.embeddings."


def fit_state(state: State, saved: ViTConfig, wanted: ViTConfig, expected: State) -> tuple[State, list[str]]:
    """Return a value for each of the `expected` keys, and the keys of a head that had to be made new."""
    head = {key: value for key, value in state.items() if key.startswith(HEADS)}
    body = {key.removeprefix("vit."): value for key, value in state.items() if key not in head}
    _fit_embeddings(body, saved, wanted)
    prefix = "vit." if any(key.startswith("vit.") for key in expected) else ""
    fitted, new = {prefix + key: value for key, value in body.items()}, []
    if prefix:  # The wanted model has a head.
        had_head = bool(head) or any("Classification" in name for name in saved.architectures or ())
        kept = _fit_head(head, saved, wanted) if had_head else None
        if kept is None:
            new = [key for key in expected if key.startswith(HEADS)]
            kept = {key: torch.zeros(expected[key].shape) for key in new}
            for key in new:
                if key.endswith("weight"):
                    kept[key].normal_(std=wanted.initializer_range)
                elif key.endswith("gain"):
                    kept[key].fill_(1)
        fitted |= kept

    cure = "Restore the checkpoint, or drop the options that change its architecture"
    require_same_tensors(fitted, expected, f"the tensors of {saved.name_or_path} do not fit its config", cure)
    return fitted, new


def require_same_tensors(found: State, expected: State, fault: str, cure: str) -> None:
    misshapen = [
        f"{key} is {tuple(value.shape)}, not {tuple(expected[key].shape)}"
        for key, value in found.items()
        if key in expected and value.shape != expected[key].shape
    ]
    differences = {
        "missing": sorted(expected.keys() - found.keys()),
        "unexpected": sorted(found.keys() - expected.keys()),
        "wrongly shaped": misshapen,
    }
    listed = [f"{len(keys)} {kind} ({', '.join(keys[:4])})" for kind, keys in differences.items() if keys]
    if listed:
        raise ValueError(f"{fault}: {'; '.join(listed)}. {cure}")


def with_distillation_token(rows: Tensor) -> Tensor:
    """Tokens or positions with a row for the distillation token, which starts as a copy of the class token's."""
    return torch.cat([rows[:, :1], rows], dim=1)


def _fit_embeddings(body: State, saved: ViTConfig, wanted: ViTConfig) -> None:
    tokens, positions, projection = (_EMBEDDINGS + name for name in ("tokens", "positions", "projection.weight"))
    old, new = (patch_grid(config.image_size, config.patch_size) for config in (saved, wanted))
    if not {tokens, positions, projection} <= body.keys():
        return  # Reported with the other faults, as are positions that do not match their own config.
    if body[positions].shape[1] == saved.num_prefix_tokens + old[0] * old[1]:
        body[positions] = resize_positions(body[positions], old, new, wanted.antialias_positions)
    if wanted.use_distillation_token and not saved.use_distillation_token:
        body |= {key: with_distillation_token(body[key]) for key in (tokens, positions)}
    if wanted.num_channels != saved.num_channels:
        # Either way, an image with the same picture in every channel gives the tokens that it gave before.
        weight, channels = body[projection], wanted.num_channels
        if channels > saved.num_channels:
            source = torch.arange(channels) % saved.num_channels
            body[projection] = weight[:, source] / source.bincount()[source, None, None]
        else:
            body[projection] = weight.sum(1, keepdim=True).repeat(1, channels, 1, 1) / channels


def _fit_head(head: State, saved: ViTConfig, wanted: ViTConfig) -> State | None:
    """The saved head, arranged for the wanted labels, or None if it cannot serve them."""
    if (saved.pooling, saved.head_hidden_size) != (wanted.pooling, wanted.head_hidden_size):
        return None
    if saved.summary_head and not wanted.summary_head:  # The plain head beside it takes over.
        head = {key: value for key, value in head.items() if not key.startswith(SUMMARY_HEAD)}
    if wanted.labels != saved.labels:
        known = Counter(saved.labels)
        if any(known[name] != 1 or name.startswith("LABEL_") for name in wanted.labels):
            return None
        rows = [saved.label2id[name] for name in wanted.labels]
        of_inputs = ".hidden.", ".centre", ".gain"
        head = {key: value if any(part in key for part in of_inputs) else value[rows] for key, value in head.items()}
    if wanted.has_two_heads and not saved.has_two_heads:
        head = head | {f"distillation_{key}": value.clone() for key, value in head.items()}
    return head
