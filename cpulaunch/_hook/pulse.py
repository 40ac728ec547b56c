"""The old place of `repeat`."""

from .safety import repeat

__all__ = ["repeat"]
