"""Saves Transformers' Trainer at the warning, and resumes it in the next job."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any
from unittest import mock

from ..core.patching import patch
from .handlers import Handlers
from .training import Training
from .traits import digest, model_traits

_SETTINGS = ("learning_rate", "weight_decay", "per_device_train_batch_size", "gradient_accumulation_steps", "optim")
_NEEDED = ("get_batch_samples", "_get_output_dir", "_save_checkpoint", "_load_rng_state", "_load_from_checkpoint")
# Ours is whole, stays here, and is never taken for the best.
_WHILE_SAVING: Any = {"save_only_model": False, "push_to_hub": False, "save_strategy": "no", "save_total_limit": None}


def install(module: Any, handlers: Handlers, chain: dict[str, str]) -> None:
    def wrap(inner: Any) -> Any:
        def train(trainer: Any, /, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
            choice = resume_from_checkpoint
            if choice is True and os.path.isdir(trainer.args.output_dir):
                choice = module.get_last_checkpoint(trainer.args.output_dir)
            training = _Training(module, trainer, handlers, chain)
            training.searching = (args[0] if args else kwargs.get("trial")) is not None
            training.begin(choice)
            if not training.is_carried:
                return inner(trainer, resume_from_checkpoint, *args, **kwargs)
            if training.was_finished:
                return training.restore_result()
            with training.running():
                with training.following():
                    result = inner(trainer, training.checkpoint() or resume_from_checkpoint, *args, **kwargs)
                training.result, state = tuple(result), trainer.state
                training.finish(state.global_step, state.global_step >= state.max_steps)
            return result

        return train

    patch("walltime", "transformers.trainer:Trainer.train", wrap)


class _Training(Training):
    def __init__(self, module: Any, trainer: Any, handlers: Handlers, chain: dict[str, str]) -> None:
        super().__init__(handlers, chain, trainer.args.world_size)
        self._module, self._trainer = module, trainer
        self.searching = False
        self.result: tuple[Any, ...] = ()

    def model(self) -> Any:
        return self._trainer.model

    def describe(self) -> tuple[str, dict[str, str]]:
        trainer, args = self._trainer, self._trainer.args
        if self.searching or self.handlers.trainings:
            raise RuntimeError("it is part of a hyperparameter search or of another training")
        if not all(hasattr(trainer, name) for name in _NEEDED):
            raise RuntimeError("that needs transformers 4.46 or newer")
        return os.fspath(args.output_dir), {
            "model": model_traits(trainer.model),
            "settings": digest([getattr(args, name) for name in _SETTINGS]),
            "length": digest([args.max_steps, args.num_train_epochs]),
            "seed": digest([args.seed, args.data_seed]),
            "folder": digest(args.output_dir),
            "dataset": digest(trainer.train_dataset),
        }

    def latest_saves(self) -> list[str]:
        return [path for path in [self._module.get_last_checkpoint(self._trainer.args.output_dir)] if path]

    def checkpoint(self) -> str | None:
        return str(next(self.resumed.glob("checkpoint-*"))) if self.resumed else None

    def write(self, folder: Path) -> dict[str, Any]:
        trainer = self._trainer
        elsewhere = mock.patch.object(trainer, "_get_output_dir", lambda trial: str(folder))
        with elsewhere, mock.patch.multiple(trainer.args, **_WHILE_SAVING):
            trainer._save_checkpoint(trainer.model_wrapped, None)
        return {"callbacks": [callback.state()["attributes"] for callback in self._stateful()], "result": self.result}

    def _stateful(self) -> list[Any]:
        """Such as early stopping, whose count the Trainer would start anew."""
        return [
            each for each in self._trainer.callback_handler.callbacks if isinstance(each, self._module.ExportableState)
        ]

    def restore_result(self) -> Any:
        """Resumed, the Trainer would take one more step, or go on after an early stop."""
        trainer, checkpoint = self._trainer, self.checkpoint()
        trainer._load_from_checkpoint(checkpoint)
        trainer.state = self._module.TrainerState.load_from_json(f"{checkpoint}/{self._module.TRAINER_STATE_NAME}")
        trainer.create_optimizer_and_scheduler(trainer.state.max_steps)  # a second train() goes on with them
        trainer._load_optimizer_and_scheduler(checkpoint)
        self.go_on()
        return self._module.TrainOutput(*self.extras["result"])

    def go_on(self) -> None:
        for callback, attributes in zip(self._stateful(), self.extras["callbacks"]):
            vars(callback).update(attributes)
        super().go_on()

    def following(self) -> contextlib.ExitStack:
        """The Trainer asks for a step's batches when it has logged, evaluated and saved the step before."""
        trainer, position, stack = self._trainer, self.position, contextlib.ExitStack()
        get_batch_samples, on_epoch_begin = trainer.get_batch_samples, trainer.callback_handler.on_epoch_begin

        def begin_epoch(*args: Any, **kwargs: Any) -> Any:
            control = on_epoch_begin(*args, **kwargs)
            position.rewind() if self.resumed else position.begin_epoch()
            return control

        def fetch(batches: Any, count: int, *args: Any, **kwargs: Any) -> Any:
            if self.resumed:
                if trainer.args.ignore_data_skip:
                    position.batches = 0
                position.replay(batches)
                self.go_on()
            self.between_steps(trainer.state.global_step)
            position.before_fetch(count)
            return get_batch_samples(batches, count, *args, **kwargs)

        def skipping(inner: Any) -> Any:
            def skip_first_batches(loader: Any, num_batches: int = 0) -> Any:
                if self.resumed:
                    return loader
                position.batches = num_batches  # from the script's own checkpoint
                return inner(loader, num_batches)

            return skip_first_batches

        stack.enter_context(mock.patch.object(trainer, "get_batch_samples", fetch))
        stack.enter_context(mock.patch.object(trainer.callback_handler, "on_epoch_begin", begin_epoch))
        stack.callback(patch("walltime", "transformers.trainer:skip_first_batches", skipping))
        if self.resumed:
            stack.enter_context(mock.patch.object(trainer, "_load_rng_state", lambda checkpoint: None))
        return stack
