"""One function for each command. Each imports what it needs when it is called, so `vitkit --help` needs no torch."""

from .converting import export, optimize, tokens
from .learning import calibrate, demo, evaluate, inspect, review, train
from .learning import metric as metric
from .running import cache, embed, explain, predict, serve
from .sharing import push, refresh

# As `vitkit --help` lists them
EVERYDAY_COMMANDS = demo, train, evaluate, calibrate, predict, review, serve, inspect
OTHER_COMMANDS = tokens, explain, embed, optimize, export, push, refresh, cache
