#!/usr/bin/env bash
# Repeat the loading checks on the older transformers that a saved model supports, each with the huggingface_hub that
# it asks for and the oldest safetensors that it allows.
# Usage: scripts/check_transformers.sh VENV, an environment with vitkit and its dev extra.
set -euo pipefail
venv=$(cd "$1" && pwd)
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

for version in 4.57.6 5.0.0; do
    "$venv/bin/pip" install --quiet --no-warn-conflicts --target "$scratch/$version" \
        "transformers==$version" safetensors==0.4.3
    PYTHONPATH=$scratch/$version "$venv/bin/python" -c 'import transformers; print("transformers", transformers.__version__)'
    OLDER_LIBRARIES=$scratch/$version "$venv/bin/pytest" --quiet --numprocesses 2 tests/hub/test_saved_models.py
done
