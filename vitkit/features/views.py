"""The ways to look at a training image. Each gives a head another row to learn from."""

ZOOMS = {"zoomed": 0.8, "close": 0.6}  # the share of each side that is seen
VIEWS = "whole", "mirrored", *ZOOMS
