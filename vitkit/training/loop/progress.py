"""One progress bar for each phase of a run, on standard error."""

from typing import Any

from tqdm.auto import tqdm
from transformers import TrainerCallback


class Progress(TrainerCallback):
    def __init__(self, title: str) -> None:
        self.title = title
        self.bar: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        quiet = not state.is_world_process_zero
        self.bar = tqdm(desc=self.title, total=state.max_steps, initial=state.global_step, mininterval=1, disable=quiet)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.update()

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **_: Any) -> None:
        self.bar.set_postfix_str(f"epoch {state.epoch:.0f}: validation accuracy {metrics['eval_accuracy']:.1%}", False)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
