"""Run a model over any number of images."""
