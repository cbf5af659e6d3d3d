"""What each command does. Each yields (a record for --json, lines of text) for everything that it has to say."""

from .converting import export, optimize, tokens
from .learning import calibrate, demo, evaluate, inspect, review, train
from .running import cache, embed, explain, predict, serve
from .sharing import push, refresh

__all__ = [
    "cache",
    "calibrate",
    "demo",
    "embed",
    "evaluate",
    "explain",
    "export",
    "inspect",
    "optimize",
    "predict",
    "push",
    "refresh",
    "review",
    "serve",
    "tokens",
    "train",
]
