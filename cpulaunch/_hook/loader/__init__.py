"""Overrides the workers of the script's DataLoaders, where that leaves the samples as they are."""

from __future__ import annotations

import sys
import weakref

from ..core.notices import notices
from ..core.patching import patch
from ..core.safety import guarded
from ..core.steps import on_worker_start
from ..core.torch_internals import end_persistent_workers
from . import handles

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

DEFAULT_PREFETCH = 2
_PLAIN_VALUES = (bool, int, float, str, type(None))


def install(config: dict[str, Any]) -> None:
    notices.quiet = config["quiet"]
    overrides, target = _Overrides(config), "torch.utils.data.dataloader:DataLoader."
    patch("loader", target + "__init__", overrides.after_creation)
    if config["workers"] is not None:
        # More workers than CPUs is right for samples that wait on I/O, and the user chose the count.
        patch("loader", target + "check_worker_number_rationality", lambda warn: lambda loader: None)
        on_worker_start(lambda *_: handles.reopen(overrides.files))
    patch("loader", target + "__iter__", overrides.before_epoch)


class _Overrides:
    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        # The loaders that we made persistent, and how their dataset was when their workers started.
        self._kept: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        self._raised: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # from the script's count
        self.files: dict[int, tuple[int, int]] = {}  # while such a loader forks its workers

    def after_creation(self, create: Any) -> Any:
        apply = guarded(self._apply, "the DataLoader override")

        def __init__(loader: Any, /, *args: Any, **kwargs: Any) -> None:
            create(loader, *args, **kwargs)
            apply(loader)

        return __init__

    def before_epoch(self, iterate: Any) -> Any:
        end_stale_workers = guarded(self._end_stale_workers, "--persistent-workers")
        check_handles = guarded(self._check_handles, "--workers' check of open files")

        def __iter__(loader: Any) -> Any:
            check_handles(loader)
            end_stale_workers(loader)
            try:
                return iterate(loader)
            finally:
                self.files = {}

        return __iter__

    def _apply(self, loader: Any) -> None:
        iterable = isinstance(loader.dataset, sys.modules["torch.utils.data.dataset"].IterableDataset)
        workers = self._worker_count(loader, iterable)
        if workers > loader.num_workers:
            self._raised[loader] = loader.num_workers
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

    def _check_handles(self, loader: Any) -> None:
        if loader not in self._raised:
            return
        self.files, theirs = handles.open_files(), self._raised[loader]
        if held := handles.unshareable(loader.dataset, loader.collate_fn):
            _set_workers(loader, self._raised.pop(loader))
            notices.tell(
                f"--workers is refused for {type(loader.dataset).__name__}: it holds {held}, which workers would "
                f"share, so the count stays at {theirs}; open that in each worker, at its first sample"
            )

    def _end_stale_workers(self, loader: Any) -> None:
        """The script expects new workers each epoch: they see changes to the dataset and share nothing."""
        if loader in self._kept:
            now = _fingerprint(loader.dataset)
            if not end_persistent_workers(loader, if_unfinished=now == self._kept[loader]):
                torch = sys.modules["torch"]  # New workers would draw their seed, and later shuffles follow from it.
                torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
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
