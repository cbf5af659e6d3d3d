"""If one of these fails, transformers has changed what vitkit/training/loop/private_api.py relies on."""

import inspect

import pytest
from transformers import Trainer, TrainingArguments

from vitkit import VitkitTrainer


def test_one_private_method_is_overridden():
    ours = {name for kind in VitkitTrainer.__mro__ if kind.__module__.startswith("vitkit") for name in vars(kind)}
    assert {name for name in ours & vars(Trainer).keys() if name[0] == "_" != name[1]} == {"_save_checkpoint"}


@pytest.mark.parametrize(
    ("method", "parameters"),
    [
        ("_save_checkpoint", ["model", "trial"]),
        ("_get_output_dir", ["trial"]),
        ("_push_from_checkpoint", ["checkpoint_folder"]),
        ("save_model", ["output_dir", "_internal_call"]),
    ],
)
def test_signatures(method, parameters):
    found = list(inspect.signature(getattr(Trainer, method)).parameters)[1:]
    assert found == parameters, f"Trainer.{method} has changed; update private_api.py"


def test_attributes(tmp_path):
    assert "self._train_batch_size" in inspect.getsource(Trainer), "update AtomicTrainer.device_batch_size"
    assert "self._save_checkpoint(" in inspect.getsource(Trainer), "checkpoints are no longer written atomically"
    args = TrainingArguments(tmp_path)
    assert args.n_gpu == args._n_gpu, "update use_one_gpu"
