"""One of the two processes that test_trainer.py launches."""

import gc
import os
import sys
from pathlib import Path

import numpy as np
from accelerate import DistributedType
from accelerate.state import AcceleratorState
from helpers import pairs
from test_trainer import trainer_for
from transformers import modeling_utils

gc.freeze()  # as in conftest.py
folder, rank = Path(sys.argv[1]), os.environ["RANK"]
save = modeling_utils.safe_save_file
modeling_utils.safe_save_file = lambda *args, **kwargs: (folder / f"wrote-{rank}").touch() or save(*args, **kwargs)

options = {"use_cpu": True, "save_strategy": "epoch", "eval_strategy": "epoch", "per_device_eval_batch_size": 3}
if sys.argv[2] == "fsdp":
    options |= {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "FULL_STATE_DICT"}}
    start = AcceleratorState.__init__

    def start_sharded(self, *args, **kwargs):
        """torch can shard over CPU processes, but Accelerate offers FSDP only on accelerators."""
        start(self, *args, **kwargs)
        if plugin := kwargs.get("fsdp_plugin") or vars(self).get("fsdp_plugin"):
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, plugin

    AcceleratorState.__init__ = start_sharded
trainer_for(folder, 3, 2, **options).train()
trainer = trainer_for(folder, 3, 2, **options)
trainer.train(str(folder / "checkpoint-2"))
assert trainer.is_fsdp_enabled == (sys.argv[2] == "fsdp")
trainer.save_model()
output = trainer.predict(pairs(7))
assert output.metrics["test_count"] == 7
if rank == "0":
    np.save(folder / "logits.npy", output.predictions)
