"""Renders HTML pages: one file each, with no scripts that run and nothing to fetch."""

from __future__ import annotations

import functools
from typing import Any

import jinja2

from cpulaunch import formatting


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cpulaunch", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update({name: getattr(formatting, name) for name in ("clock", "percent", "size", "time_span")})
    return environment


def render(template: str, **values: Any) -> str:
    """`template` is a path within the package, like "compare/page.html", and extends "reports/base.html"."""
    return _environment().get_template(template).render(values)
