"""Overrides the workers of the script's DataLoaders, where that leaves the samples as they are."""

from __future__ import annotations

import functools
import sys
import weakref

from .imports import after_import
from .notices import notices
from .safety import guarded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

DEFAULT_PREFETCH = 2
_PLAIN_VALUES = (bool, int, float, str, type(None))


def install(config: dict[str, Any]) -> None:
    notices.quiet = config["quiet"]
    after_import("torch.utils.data.dataloader", lambda module: _Overrides(module, config).patch())


class _Overrides:
    def __init__(self, module: Any, config: dict[str, Any]) -> None:
        self._module = module
        self._config = config
        # The loaders that we made persistent, and how their dataset was when their workers started.
        self._kept: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()

    def patch(self) -> None:
        loader_class = self._module.DataLoader
        create, iterate = loader_class.__init__, loader_class.__iter__
        check_count = loader_class.check_worker_number_rationality
        apply, retire_stale_workers = guarded(self._apply), guarded(self._retire_stale_workers)

        # Lightning reads this signature to build a loader again.
        @functools.wraps(create)
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            create(self, *args, **kwargs)
            apply(self)

        @functools.wraps(iterate)
        def __iter__(self: Any) -> Any:
            retire_stale_workers(self)
            return iterate(self)

        @functools.wraps(check_count)
        def check_worker_number_rationality(loader: Any) -> None:
            # More workers than CPUs is right for samples that wait on I/O, and the user chose the count.
            if self._config["workers"] is None:
                check_count(loader)

        loader_class.__init__ = __init__
        loader_class.check_worker_number_rationality = check_worker_number_rationality
        if self._config["persistent"]:
            loader_class.__iter__ = __iter__

    def _apply(self, loader: Any) -> None:
        iterable = isinstance(loader.dataset, self._module.IterableDataset)
        workers = self._worker_count(loader, iterable)
        if workers != loader.num_workers:
            _set_workers(loader, workers)
        if not workers:
            if self._config["workers"] is None:
                notices.tell("--prefetch and --persistent-workers need loader workers; add --workers N")
            return
        loader.prefetch_factor = self._config["prefetch"] or loader.prefetch_factor or DEFAULT_PREFETCH
        if self._config["persistent"] and not loader.persistent_workers:
            if iterable:
                notices.tell(
                    f"--persistent-workers is refused for {type(loader.dataset).__name__}: an iterable "
                    "dataset that outlives its epoch can yield other samples"
                )
            else:
                self._kept[loader] = None
                vars(loader)["persistent_workers"] = True  # DataLoader.__setattr__ forbids it

    def _worker_count(self, loader: Any, iterable: bool) -> int:
        import multiprocessing

        wanted: int | None = self._config["workers"]
        theirs: int = loader.num_workers
        # A daemon, such as a pool's or another loader's worker, may not have children.
        if wanted is None or wanted == theirs or multiprocessing.current_process().daemon:
            return theirs
        name = type(loader.dataset).__name__
        if iterable:
            notices.tell(
                f"--workers is refused for {name}: with an iterable dataset the count changes which "
                f"samples are seen, so it stays at {theirs}"
            )
            return theirs
        if wanted == 0 and loader.worker_init_fn is not None:
            notices.tell(f"--workers 0 would skip the worker_init_fn of {name}, so it keeps one worker")
            return 1
        return wanted

    def _retire_stale_workers(self, loader: Any) -> None:
        """The script expects new workers each epoch: they see changes to the dataset and share nothing."""
        if loader not in self._kept:
            return
        iterator, now = loader._iterator, _fingerprint(loader.dataset)
        if iterator is not None:
            unfinished = getattr(iterator, "_rcvd_idx", 0) < getattr(iterator, "_send_idx", 0)
            if unfinished or now != self._kept[loader]:
                loader._iterator = None
        self._kept[loader] = now


def _set_workers(loader: Any, workers: int) -> None:
    import multiprocessing

    had_none, loader.num_workers = loader.num_workers == 0, workers
    if workers == 0:
        loader.multiprocessing_context = None
        vars(loader).update(prefetch_factor=None, persistent_workers=False, timeout=0)
    elif had_none and sys.platform == "linux":
        # A script written without workers may have no __main__ guard, and a dataset that does not pickle.
        usual = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        if usual != "fork":
            loader.multiprocessing_context = "fork"


def _fingerprint(value: Any, depth: int = 4) -> object:
    """Differs after `set_epoch`, a new transform or added samples, also inside a Subset or ConcatDataset."""
    if isinstance(value, _PLAIN_VALUES):
        return value
    if isinstance(value, (list, tuple, dict)):
        items = value.values() if isinstance(value, dict) else value
        # Of a long one, the first items are enough to show a shuffle.
        parts = [_fingerprint(item, depth - 1) for _, item in zip(range(32 if depth else 0), items)]
        return id(value), len(value), parts
    attributes = list(getattr(value, "__dict__", {}).values()) if depth else []
    return id(value), [_fingerprint(item, depth - 1) for item in attributes]
