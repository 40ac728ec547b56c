"""Saves Lightning's Trainer at the warning, and resumes it in the next job."""

from __future__ import annotations

import inspect
import os
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..core import torch_internals as internals
from ..core.patching import patch
from ..fast.timing import is_seeded
from .handlers import Handlers
from .training import Training
from .traits import digest, model_traits, public

CHECKPOINT = "lightning.pt"  # a script's search for *.ckpt must not find it
# Without them, a new logs folder would lose track of the best checkpoints, and a step could be saved twice.
_OF_CHECKPOINT_CALLBACKS = ("dirpath", "_last_global_step_saved", "_last_checkpoint_saved")
_trainings: dict[int, _Training] = {}  # by the id of the trainer, which must stay fit to be pickled


def install(package: Any, handlers: Handlers, chain: dict[str, str]) -> None:
    def around(target: str, function: Any) -> None:
        def wrap(inner: Any) -> Any:
            return lambda *args, **kwargs: function(inner, *args, **kwargs)

        patch("walltime", f"{package.__name__}.{target}", wrap)

    def restore(inner: Any, connector: Any, path: Any = None, *args: Any, **kwargs: Any) -> Any:
        """The first moment at which the ranks have met and the model has its layers."""
        trainer = connector.trainer
        _trainings.pop(id(trainer), None)
        tuning = trainer.fast_dev_run or any(getattr(each, "_early_exit", False) for each in trainer.callbacks)
        if trainer.state.fn == "fit" and not tuning:
            training = _Training(trainer, handlers, chain)
            training.begin(path)
            if training.is_carried:
                _trainings[id(trainer)] = training
            if training.resumed:
                return training.load(partial(inner, connector), path)
        return inner(connector, path, *args, **kwargs)

    def run_stage(inner: Any, trainer: Any) -> Any:
        if id(trainer) not in _trainings:
            return inner(trainer)
        try:
            return _trainings[id(trainer)].run(inner)
        finally:
            del _trainings[id(trainer)]

    def advance(inner: Any, loop: Any, fetcher: Any) -> Any:
        training = _trainings.get(id(loop.trainer))
        return training.advance(inner, loop, fetcher) if training and training.started else inner(loop, fetcher)

    def iterate(inner: Any, fetcher: Any) -> Any:
        for training in list(_trainings.values()):
            training.before_iterating(fetcher)
        return inner(fetcher)

    def on_signal(inner: Any, connector: Any, number: int, frame: Any) -> None:
        """Lightning's own would save in the middle of a step, or of a test, under a name that any job picks up."""
        if id(connector.trainer) not in _trainings and connector.trainer.state.fn == "fit":
            return inner(connector, number, frame)  # type: ignore[no-any-return]
        handlers.stop_signal = number
        if handlers.intercepting:
            handlers.ending.request(number)

    def call(inner: Any, command: Any, *args: Any, **kwargs: Any) -> Any:
        """If Lightning's handler has saved after all, the one requeue is still ours."""
        if list(command[:2]) != ["scontrol", "requeue"] or not handlers.intercepting:
            return inner(command, *args, **kwargs)
        handlers.end_after_handler()
        return 0

    around("trainer.connectors.checkpoint_connector:_CheckpointConnector._restore_modules_and_callbacks", restore)
    around("trainer.trainer:Trainer._run_stage", run_stage)
    around("loops.training_epoch_loop:_TrainingEpochLoop.advance", advance)
    around("loops.fetchers:_DataFetcher.__iter__", iterate)
    around("trainer.connectors.signal_connector:_SignalConnector._slurm_sigusr_handler_fn", on_signal)
    around("trainer.connectors.signal_connector:_SignalConnector._sigterm_notifier_fn", on_signal)
    around("trainer.connectors.signal_connector:call", call)


class _Training(Training):
    def __init__(self, trainer: Any, handlers: Handlers, chain: dict[str, str]) -> None:
        super().__init__(handlers, chain, trainer.world_size)
        self._trainer, self._connector, self._loop = trainer, trainer._checkpoint_connector, trainer.fit_loop
        self.started = False
        self._new_workers = True  # the epoch has started them, and has not found them there
        self._totals: dict[str, Any] = {}  # of what is logged for the epoch, from the earlier job

    def model(self) -> Any:
        return self._trainer.lightning_module

    def describe(self) -> tuple[str, dict[str, str]]:
        trainer, model, source = self._trainer, self._trainer.lightning_module, self._loop._data_source.instance
        if self.handlers.trainings:
            raise RuntimeError("it is part of another training")
        if not hasattr(self._loop, "reset_restart_stage"):
            raise RuntimeError("that needs lightning 2.5 or newer")
        # A folder that Lightning has chosen gets a new number in each run.
        names = [(each.dirpath, each.filename) for each in self._savers() if "version_" not in str(each.dirpath)]
        return os.fspath(trainer.default_root_dir), {
            "model": model_traits(model),
            "settings": digest({key: value for key, value in model.hparams.items() if isinstance(value, (int, float))}),
            "length": digest([trainer.max_epochs, trainer.max_steps, trainer.accumulate_grad_batches]),
            "seed": digest(is_seeded() and torch.initial_seed()),
            "folder": digest([trainer.default_root_dir, names]),
            "dataset": digest(public(source) if hasattr(source, "train_dataloader") else source),
        }

    def _savers(self) -> list[Any]:
        return [callback for callback in self._trainer.checkpoint_callbacks if hasattr(callback, "best_model_path")]

    def latest_saves(self) -> list[str]:
        names = ("last_model_path", "_last_checkpoint_saved")
        paths = [getattr(callback, name, "") for callback in self._savers() for name in names]
        return [*filter(None, paths), *(each.best_model_path for each in self._savers() if each.monitor is None)]

    def write(self, folder: Path) -> dict[str, Any]:
        trainer, model = self._trainer, self._trainer.lightning_module
        checkpoint = self._connector.dump_checkpoint(False)  # Trainer.save_checkpoint would hang if a rank failed
        if self.rank == 0:
            torch.save(checkpoint, folder / CHECKPOINT)
        totals = {key: each for key, each in self._loop.epoch_loop._results.items() if each.is_tensor}
        return {
            "savers": [{name: getattr(each, name) for name in _OF_CHECKPOINT_CALLBACKS} for each in self._savers()],
            "metrics": dict(trainer.callback_metrics),
            "totals": {key: (each.value, getattr(each, "cumulated_batch_size", 0)) for key, each in totals.items()},
            "gradients": [] if model.automatic_optimization else [weight.grad for weight in model.parameters()],
            "new_workers": self._new_workers,
        }

    def close_logs(self) -> None:
        for logger in self._trainer.loggers:
            logger.finalize("finished")

    def load(self, restore: Any, choice: Any) -> None:
        for callback, attributes in zip(self._savers(), self.extras["savers"]):
            vars(callback).update(attributes)
        self._choice_of_script = choice
        restore(*self._arguments())
        self._connector._ckpt_path = choice  # which ModelCheckpoint does not rotate away

    def _arguments(self) -> tuple[Any, ...]:
        assert self.resumed
        asks = "weights_only" in inspect.signature(self._connector.resume_start).parameters
        return (str(self.resumed / CHECKPOINT), *[False][:asks])

    def run(self, run_stage: Any) -> None:
        trainer = self._trainer
        if self.resumed:
            trainer._logger_connector._callback_metrics.update(self.extras["metrics"])
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")
        if self.was_finished:
            return self.go_on()
        self.started = True
        with self.running():
            run_stage(trainer)
            self.finish(trainer.global_step, not trainer.should_stop)

    def go_on(self) -> None:
        """As if never restarted: Lightning would skip a validation, and this epoch's step of the schedulers."""
        for loop in self._loop, self._loop.epoch_loop, self._loop.epoch_loop.val_loop:
            loop.on_iteration_done()
        for weight, gradient in zip(self._trainer.lightning_module.parameters(), self.extras["gradients"]):
            weight.grad = gradient
        super().go_on()

    def before_iterating(self, fetcher: Any) -> None:
        if fetcher is self._loop._data_fetcher and not self.resumed:
            loaders = fetcher.combined_loader.flattened
            self._new_workers = not any(map(internals.has_persistent_workers, loaders))
            self.position.begin_epoch(loaders)

    def advance(self, advance: Any, loop: Any, fetcher: Any) -> None:
        if self.resumed:
            self._resume_epoch(fetcher)
        # Between the batches of one step, the gradients so far would be lost.
        if loop.batch_progress.current.ready % self._trainer.accumulate_grad_batches == 0:
            self.between_steps(self._trainer.global_step)
        self.position.before_fetch(1)
        advance(loop, fetcher)
        while self._totals:
            key, (value, count) = self._totals.popitem()
            if (result := loop._results.get(key)) is not None and result.meta.on_epoch:
                extreme = result.meta.is_max_reduction or result.meta.is_min_reduction
                result.value = result.meta.reduce_fx(result.value, value) if extreme else result.value + value
                if result.meta.is_mean_reduction:
                    result.cumulated_batch_size = result.cumulated_batch_size + count

    def _resume_epoch(self, fetcher: Any) -> None:
        trainer, connector, loaders = self._trainer, self._connector, fetcher.combined_loader.flattened
        # Lightning skips these hooks. What they set up is needed, and what they do to the saved state is not.
        calls = sys.modules[type(self._loop).__module__].call
        calls._call_callback_hooks(trainer, "on_train_epoch_start")
        calls._call_lightning_module_hook(trainer, "on_train_epoch_start")
        connector.resume_start(*self._arguments())
        trainer.strategy.load_model_state_dict(connector._loaded_checkpoint, trainer.lightning_module.strict_loading)
        connector.restore_optimizers_and_schedulers()
        connector._ckpt_path, connector._loaded_checkpoint = self._choice_of_script, {}
        self._new_workers, self._totals = self.extras["new_workers"], self.extras["totals"]
        if not all(hasattr(loader, "load_state_dict") for loader in loaders):  # else Lightning has restored them
            for loader in filter(internals.has_persistent_workers, loaders) if self._new_workers else ():
                internals.end_persistent_workers(loader, if_unfinished=False)
            self.position.rewind(loaders)
            self.position.replay(iter(fetcher))
        self.go_on()
