import re
import subprocess
import sys
from pathlib import Path

from vitkit.repository import SHIPPED

ROOT = Path(__file__).parents[1]


def siblings(name):
    """As transformers finds them."""
    return {
        f"{module}.py" for module in re.findall(r"(?m)^\s*from \.(\S*) import", (ROOT / "vitkit" / name).read_text())
    }


def test_imports_run_one_way():
    """The order is in pyproject.toml."""
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_loose_files_are_the_shipped_ones():
    assert {file.name for file in (ROOT / "vitkit").glob("*.py")} == {*SHIPPED, "__init__.py", "__main__.py"}
    assert siblings("architecture.py") == {"quantity.py"} and not siblings("quantity.py")  # They need no torch.
    assert not siblings("vit.py")


def test_each_entry_to_the_shipped_code_imports_all_that_it_needs_itself():
    assert siblings("modeling.py") == set(SHIPPED) - {"modeling.py"}
    assert all(siblings(name) <= set(SHIPPED) for name in SHIPPED)
    assert not siblings("pipelines.py")
