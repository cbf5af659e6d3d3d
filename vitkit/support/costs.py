"""What a ViT costs, by arithmetic alone: no torch, no weights."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BlockCosts:
    """Of one transformer block, for one image."""

    width: int
    mlp_width: int

    @property
    def parameters(self) -> int:
        matrices = 4 * self.width**2 + 2 * self.width * self.mlp_width
        return matrices + 9 * self.width + self.mlp_width  # with its biases and two norms

    def multiply_adds(self, tokens: int) -> int:
        return tokens * self.width * (4 * self.width + 2 * tokens + 2 * self.mlp_width)

    def activations(self, tokens: int) -> int:
        """The floats that a backward pass needs."""
        return tokens * (10 * self.width + 2 * self.mlp_width)


def patch_embedding_stats(
    image_h: int, image_w: int, patch_size: int, in_channels: int, embed_dim: int, use_cls_token: bool
) -> list[int]:
    """Return [grid_h, grid_w, num_patches, seq_len, proj_params]."""
    _require_positive(
        image_h=image_h, image_w=image_w, patch_size=patch_size, in_channels=in_channels, embed_dim=embed_dim
    )
    if image_h % patch_size or image_w % patch_size:
        nearest = "x".join(str(max(1, round(side / patch_size)) * patch_size) for side in (image_h, image_w))
        raise ValueError(
            f"patch size {patch_size} does not divide a {image_h}x{image_w} image; "
            f"make each side a multiple of it, such as {nearest}"
        )
    grid_h, grid_w = image_h // patch_size, image_w // patch_size
    projection = (patch_size**2 * in_channels + 1) * embed_dim
    return [int(n) for n in (grid_h, grid_w, grid_h * grid_w, grid_h * grid_w + bool(use_cls_token), projection)]


def model_costs(
    image_size: tuple[int, int],
    patch_size: int,
    channels: int,
    width: int,
    layers: int,
    mlp_width: int,
    classes: int,
    distilled: bool = False,
) -> dict[str, int]:
    """Tokens, parameters and arithmetic for one image through a classifier with a linear head.

    `macs` counts the multiply-adds of every matrix product in the full pass (what papers often call FLOPs);
    `flops` is twice that.
    """
    _require_positive(layers=layers, mlp_width=mlp_width, classes=classes)
    grid_h, grid_w, patches, _, projection = patch_embedding_stats(*image_size, patch_size, channels, width, True)
    prefix = 1 + distilled
    tokens = patches + prefix
    block = BlockCosts(width, mlp_width)
    total = projection + (prefix + tokens + 2) * width + layers * block.parameters + prefix * (width + 1) * classes
    macs = patches * (projection - width) + layers * block.multiply_adds(tokens) + prefix * width * classes
    return {
        "grid_h": grid_h,
        "grid_w": grid_w,
        "num_patches": patches,
        "seq_len": tokens,
        "proj_params": projection,
        "total_params": total,
        "macs": macs,
        "flops": 2 * macs,
    }


def _require_positive(**values: int) -> None:
    for name, value in values.items():
        if value < 1 or value != int(value):
            raise ValueError(f"{name} must be a positive whole number, not {value}")
