"""One function for each command. Each imports what it needs when it is called, so `vitkit --help` needs no torch."""

from .converting import export, optimize, tokens
from .learning import calibrate, demo, evaluate, inspect, metric, review, train
from .running import cache, embed, explain, predict, serve
from .sharing import push, refresh

# In the order of `vitkit --help`
__all__ = [  # noqa: RUF022
    "demo",
    "train",
    "evaluate",
    "calibrate",
    "predict",
    "review",
    "serve",
    "inspect",
    "tokens",
    "explain",
    "embed",
    "optimize",
    "export",
    "push",
    "refresh",
    "cache",
    "metric",
]
