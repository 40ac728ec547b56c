"""Raises a low limit on open files: each tensor that comes from a DataLoader worker holds one."""

from __future__ import annotations

MOST_FILES = 65536  # programs that close every possible descriptor crawl under a higher limit


def allow_open_files() -> None:
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < MOST_FILES:
        resource.setrlimit(resource.RLIMIT_NOFILE, (MOST_FILES if hard < 0 else min(hard, MOST_FILES), hard))
