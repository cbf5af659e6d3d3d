"""Make the head from the names of the classes, with no images."""

import torch
import torch.nn.functional as F

from .base import Fitted, Job, Method


class ZeroShot(Method):
    needs_data = False
    takes_class_names = True

    @torch.no_grad()
    def fit(self, job: Job) -> Fitted:
        model, processor = job.model.eval(), job.model.image_processor
        # With no photos at hand, a few smooth made-up pictures give the usual length of a pooled vector.
        coarse = 255 * torch.rand(4, processor.num_channels, 8, 8, generator=torch.Generator().manual_seed(0))
        pictures = F.interpolate(coarse, processor.output_size, mode="bilinear")
        typical = model.outputs(processor.standardize(pictures)).pooled
        assert job.names is not None
        model.set_plain_head(*map(torch.from_numpy, job.names.head(typical.numpy())))
        return Fitted(model, trained_on=None, scored=None)


method = ZeroShot()
