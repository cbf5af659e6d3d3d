"""Adapt a fitted head to photos that have no labels."""

import copy
import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...data.splits import Split
from ...features.probing import Probe, encode_for_head
from ...heads.adaptation import Adaptation, Seen
from ...heads.features import Features, join_each
from ...heads.linear import LinearHead

MOST_ADAPTED_TO = 1000  # photos; more move the head little further
_MOST_KNOWN_ROWS = 1500
logger = logging.getLogger("vitkit")


class Adapted(NamedTuple):
    probe: Probe
    left_out: np.ndarray  # the logits of its scored images
    pooled: np.ndarray  # of the photos that it was adapted to


def adapted(probe: Probe, unlabelled: Split) -> Adapted | None:
    """None, and a word on why, if the head is better left as it is."""
    head, data, encoder = probe.head, probe.data, probe.encoder
    assert isinstance(head, LinearHead)
    photos = unlabelled.distinct(but=np.asarray(data.images.digests)).sample(MOST_ADAPTED_TO)
    if not len(photos):
        logger.warning("the model is not adapted to the unlabelled photos, since all of them are training photos")
        return None

    scored = data.images.select(head.scored)
    places = np.sort(scored.even_order(seed=0)[: _MOST_KNOWN_ROWS // len(data.views)])
    known = replace(data, images=scored.select(places), scores_all=True)
    features, _ = encode_for_head(encoder, known.parts)
    assert isinstance(features, Features)
    scaling, old = head.as_summary(features)
    batches = encoder.batches(photos, title="encoding unlabelled photos", with_patches=head.scorer is not None)
    parts = ((each.pooled, scaling.transform(each), head.decision_function(each)) for each in batches)
    pooled, *new = join_each(parts, len(photos))

    found = Adaptation.fit(
        Seen(scaling.transform(features), head.out_of_fold.logits[places]), known.problem, Seen(*new)
    )
    if isinstance(found, str):
        logger.warning(f"the model is not adapted to the {len(photos)} unlabelled photos, since {found}")
        return None
    outputs = np.concatenate([found.linear(scaling.transform(batch)) for batch in encoder.batches(scored)])
    left_out = outputs + found.old_share * head.out_of_fold.logits  # for the images that it has not learnt from
    left_out[places] = found.left_out
    head = copy.copy(head)
    head.summary = scaling, found.applied(old)
    return Adapted(replace(probe, head=head), left_out, pooled)
