"""Run each command of a JSON list on the pretend accelerator, and print how many operations it ran there."""

import json
import sys

import pretend_accelerator

from vitkit.cli import main

for command in json.loads(sys.argv[1]):
    before = pretend_accelerator.operations
    assert main([*command, "--json"]) == 0
    print(json.dumps({"operations": pretend_accelerator.operations - before}))
