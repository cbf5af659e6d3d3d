"""How many tokens each block should merge, to save a given share of the arithmetic."""

from bisect import bisect_left

from ..configuration import ViTConfig
from ..support.costs import BlockCosts

_RATES = [1.02**step / 1000 for step in range(600)]  # from merging nothing to halving in every block
_FEWEST_LEFT = 1 / 12  # of the patches; merging the last few saves little and costs much


def merging_schedule(config: ViTConfig, saving: float) -> list[int]:
    """The gentlest schedule that saves this share, or else the most that can be saved.

    The share of its tokens that a block merges grows with the square of its depth. Early tokens look alike without
    meaning the same, so for equal savings this disturbs the answers far less than one count for all blocks.
    """
    enough = bisect_left(_RATES[:-1], saving, key=lambda rate: share_saved(config, _schedule(config, rate)))
    return _schedule(config, _RATES[enough])


def share_saved(config: ViTConfig, schedule: list[int]) -> float:
    """Of the blocks' multiply-adds on the way to the logits."""
    return 1 - _work(config, schedule) / _work(config, [0] * len(schedule))


def _has_short_last_block(config: ViTConfig) -> bool:
    return config.pooling == "cls" and not config.summary_head


def _schedule(config: ViTConfig, rate: float) -> list[int]:
    layers, left, counts = config.num_hidden_layers, config.patch_count, []
    fewest = max(1, round(_FEWEST_LEFT * left))
    for depth in range(1, layers + 1):
        counts.append(min(int(left * min(rate * (depth / layers) ** 2, 0.5)), left - fewest))
        left -= counts[-1]
    return [*counts[:-1], 0] if _has_short_last_block(config) else counts  # That drops the patches anyway.


def _work(config: ViTConfig, schedule: list[int]) -> int:
    block, prefix = BlockCosts(config.hidden_size, config.intermediate_size), config.num_prefix_tokens
    tokens, total = prefix + config.patch_count, 0
    for depth, merged in enumerate(schedule, 1):
        if depth == len(schedule) and _has_short_last_block(config):
            total += block.multiply_adds(tokens, queries=prefix, left=prefix)
        else:
            total += block.multiply_adds(tokens, left=tokens - merged)
        tokens -= merged
    return total
