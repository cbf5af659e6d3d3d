"""Run each command of a JSON list on the pretend accelerator, and print how many operations it ran there."""

import json
import sys

import peft
import pretend_accelerator

from vitkit.cli import main

peft.peft_model.infer_device = lambda: "cpu"  # safetensors reads onto real devices only.
for command in json.loads(sys.argv[1]):
    before = pretend_accelerator.operations
    assert main([*command, "--json"]) == 0
    print(json.dumps({"operations": pretend_accelerator.operations - before}))
