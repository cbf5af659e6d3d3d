"""Tell how rows of `pixel_values` were normalised, since a teacher has to undo that."""

import logging

from torch import Tensor

from ...image_processing import VitkitImageProcessor

_USUAL = (  # (mean, deviation)
    ((0.0, 0.0, 0.0), (1.0, 1.0, 1.0)),
    ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),  # ImageNet's
    ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),  # CLIP's
)
_CURE = "pass processing_class=VitkitImageProcessor(size, image_mean=..., image_std=...) with those that were used"
logger = logging.getLogger("vitkit")


def processor_behind(pixel_values: Tensor, assumed: VitkitImageProcessor) -> VitkitImageProcessor:
    """`assumed`, or the same with the mean and deviation that these (images, channels, height, width) values show.

    Undoing the right normalisation gives back whole numbers from 0 to 255, except where augmentation has drawn.
    """
    channels = assumed.num_channels
    plain = assumed.changed(do_rescale=True, rescale_factor=1 / 255, do_normalize=True)
    others = [plain.changed(image_mean=mean[:channels], image_std=std[:channels]) for mean, std in _USUAL]
    candidates = [assumed, *(each for each in others if each.num_channels == channels)]
    best = max(candidates, key=lambda processor: _share_of_pixels(processor.unstandardize(pixel_values)))
    if _share_of_pixels(best.unstandardize(pixel_values)) > 0.6:
        if best is not assumed:
            logger.warning(
                f"the rows of pixel_values have mean {best.image_mean} and deviation {best.image_std}, unlike the "
                "model's processor; the teacher and the saved model will follow the rows"
            )
        return best

    channel = pixel_values[:, 0]
    if len(channel.unique()) <= min(256, channel.numel() / 4):  # 8-bit pixels still, on a scale that we do not know
        raise ValueError(f"the teacher cannot tell how the rows of pixel_values were normalised; {_CURE}")
    pixels = assumed.unstandardize(pixel_values)
    if ((pixels < -16) | (pixels > 271)).float().mean() > 0.05:
        logger.warning(f"the rows of pixel_values lie outside the range of the model's processor; {_CURE}")
    return assumed


def _share_of_pixels(values: Tensor) -> float:
    """Of the values, those that are whole numbers from 0 to 255."""
    return float(((values - values.round().clamp(0, 255)).abs() < 0.02).float().mean())
