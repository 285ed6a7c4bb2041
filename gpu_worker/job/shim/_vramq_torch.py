"""Tells PyTorch the job's booking as CUDA starts, so that it frees its cache before it overruns.

A variable does that only from PyTorch 2.10 on, and not beside PYTORCH_CUDA_ALLOC_CONF. Nothing here
may break the job, so any error leaves PyTorch without a limit, and the agent as the backstop.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from importlib import machinery

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from types import ModuleType
    from typing import Any


class _Finder:
    """Waits for `torch.cuda` to be imported, which most Pythons of a job never do."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        if name != "torch.cuda":
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        # Any other loader may serve many modules, and so must not be changed.
        if spec and isinstance(spec.loader, machinery.SourceFileLoader):
            _hook_after_loading(spec.loader)
        return spec


def _hook_after_loading(loader: Any) -> None:
    def exec_module(cuda: ModuleType) -> None:
        del loader.exec_module
        loader.exec_module(cuda)
        with contextlib.suppress(Exception):
            _Limiter(cuda).hook()

    loader.exec_module = exec_module


class _Limiter:
    """Limits only the cards that this process uses, since a limit opens a context on its card."""

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        self._fraction = float(os.environ["VRAMQ_TORCH_FRACTION"])
        self._limited: set[int] = set()

    def hook(self) -> None:
        # PyTorch runs this when it starts CUDA, and so before any limit that the job sets itself.
        self._cuda._lazy_call(self._on_start)
        if "," in os.environ.get("CUDA_VISIBLE_DEVICES", ""):
            self._follow_set_device()
            self._follow_own_limits()

    def _on_start(self) -> None:
        with contextlib.suppress(Exception):
            cards = range(self._cuda.device_count())
            rank = os.environ.get("LOCAL_RANK", "")
            if len(cards) > 1 and rank.isdigit():
                self._limit([int(rank) % len(cards)])
            elif len(cards) == 1 or not _is_child_of_multiprocessing():
                self._limit(cards)

    def _follow_set_device(self) -> None:
        """Limits the card that a rank chooses, which may have no LOCAL_RANK to tell by."""
        set_device = self._cuda.set_device

        @functools.wraps(set_device)
        def set_and_limit(*args: Any, **kwargs: Any) -> None:
            set_device(*args, **kwargs)
            with contextlib.suppress(Exception):
                if self._cuda.is_initialized():
                    self._limit([self._cuda.current_device()])

        self._cuda.set_device = set_and_limit

    def _follow_own_limits(self) -> None:
        """Notes the cards that the job limits itself, which `set_device` must then leave alone."""
        set_fraction = self._cuda.set_per_process_memory_fraction

        @functools.wraps(set_fraction)
        def set_and_note(fraction: float, device: Any = None) -> None:
            set_fraction(fraction, device)
            with contextlib.suppress(Exception):
                self._limited.add(self._cuda._get_device_index(device, optional=True))

        self._cuda.set_per_process_memory_fraction = set_and_note
        self._cuda.memory.set_per_process_memory_fraction = set_and_note

    def _limit(self, cards: Iterable[int]) -> None:
        for card in cards:
            if card not in self._limited:
                self._limited.add(card)
                # Older releases would leave a later card as the current one.
                with self._cuda.device(card) if card else contextlib.nullcontext():
                    self._cuda.set_per_process_memory_fraction(self._fraction, card)


def _is_child_of_multiprocessing() -> bool:
    import multiprocessing

    return multiprocessing.parent_process() is not None


def install() -> None:
    sys.meta_path.insert(0, _Finder())
