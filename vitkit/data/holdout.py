"""Make a validation split, or folds, where the data has none."""

from collections import Counter, defaultdict

import numpy as np

from .splits import Split

SHARE, MOST = 0.15, 5000


def hold_out(split: Split, groups: np.ndarray, seed: int) -> tuple[Split, Split]:
    """A (train, validation) pair."""
    held = held_out_indices(split, groups, seed)
    if not held:
        raise ValueError(
            "no class has images from two different groups, so none can be held out for validation; add images"
        )
    return split.select(set(range(len(split))) - held), split.select(held)


def held_out_indices(split: Split, groups: np.ndarray, seed: int) -> set[int]:
    """Seeded and stratified. Each group stays together, and every class keeps an image in training."""
    members = defaultdict(list)
    for index, name in enumerate(groups.tolist()):
        members[name].append(index)
    left, strata = Counter(split.counts()), defaultdict(list)
    for group in members.values():  # With several labels, the rarest decides.
        strata[min(split.labels[group[0]] or ("",), key=left.__getitem__)].append(group)

    rng, share, held = np.random.default_rng(seed), min(SHARE, MOST / len(split)), set[int]()
    for _, stratum in sorted(strata.items()):
        wanted = max(1, round(share * len(stratum)))
        for i in rng.permutation(len(stratum)):
            taken = Counter(name for index in stratum[i] for name in split.labels[index] or ())
            if wanted and all(left[name] > count for name, count in taken.items()):
                held.update(stratum[i])
                left.subtract(taken)
                wanted -= 1
    return held


def assign_folds(split: Split, groups: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Each image's fold. Every class is dealt out evenly, and each group stays together."""
    _, first, group = np.unique(groups, return_index=True, return_inverse=True)
    shuffled = np.argsort(first)[np.random.default_rng(seed).permutation(len(first))]
    by_class = sorted(shuffled, key=lambda each: split.labels[int(first[each])] or ())
    fold_of_group = np.empty(len(first), int)
    fold_of_group[by_class] = np.arange(len(first)) % folds
    return fold_of_group[group]
