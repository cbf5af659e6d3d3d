#!/usr/bin/env bash
# Check that a built wheel, and an install from a git URL, both run the demo outside the checkout.
# Usage: scripts/check_install.sh VENV, an environment with vitkit's dependencies. Its vitkit is replaced.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
venv=$(cd "$1" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$root" source
"$venv/bin/pip" wheel --quiet --no-deps --wheel-dir . ./source
for package in "$scratch"/vitkit-*.whl "git+file://$root"; do
    "$venv/bin/pip" install --quiet --no-deps --force-reinstall "$package"
    HF_HUB_OFFLINE=1 TQDM_DISABLE=1 "$venv/bin/vitkit" demo --json | "$venv/bin/python" -c '
import json, sys, vitkit
accuracy = json.load(sys.stdin)["accuracy"]
print(f"demo accuracy {accuracy:.1%}")
sys.exit(accuracy < 0.95 or "site-packages" not in vitkit.__file__)'
done
