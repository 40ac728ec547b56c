#!/usr/bin/env python3
"""Redraws docs/watch.svg: runs a watched job in tmux, and draws the screen that tmux holds."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from html import escape
from itertools import groupby
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import TerminalTheme
from rich.text import Text

CHECKOUT = Path(__file__).resolve().parents[1]
COMMAND = "cpulaunch --watch symptoms.py slow-storage --seconds 60"
COLUMNS, LINES = 92, 19
WIDTH, HEIGHT, MARGIN = 9, 20, 16
BLOCKS = "▁▂▃▄▅▆▇█"
PAPER, INK = (22, 26, 33), (220, 224, 232)
COLOURS = [(0, 0, 0), (235, 110, 110), (100, 200, 130), (240, 175, 80), (110, 160, 240), (200, 140, 230)]
COLOURS += [(90, 180, 225), INK]
THEME = TerminalTheme(PAPER, INK, COLOURS, [(75, 82, 96), *COLOURS[1:]])


def capture() -> str:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as folder:

        def tmux(*words: str) -> str:
            argv = ["tmux", "-u", "-f", os.devnull, "-S", f"{folder}/socket", *words]
            environ = {**os.environ, "PATH": path, "PS1": "$ ", "LC_ALL": "C.UTF-8"}
            return subprocess.run(argv, env=environ, check=True, capture_output=True, text=True).stdout

        size = ("-x", str(COLUMNS), "-y", str(LINES))
        tmux("new-session", "-d", *size, "-c", str(CHECKOUT / "scripts/workloads"), "env", "PS1=$ ", "sh")
        try:
            time.sleep(0.5)
            tmux("send-keys", COMMAND, "Enter")
            for _ in range(600):
                screen = tmux("capture-pane", "-e", "-p")
                if "step 200" in screen and "--workers" in screen:
                    return screen
                time.sleep(0.1)
            raise SystemExit(f"the live view gave no verdict:\n{screen}")
        finally:
            tmux("kill-server")


def draw(screen: str) -> str:
    """Bars are drawn as shapes and text is fixed to the grid, so the viewer's font cannot shift them."""
    console, shapes = Console(), []
    for row, line in enumerate(Text.from_ansi(screen.rstrip()).split()):
        column, bottom = 0, MARGIN + (row + 1) * HEIGHT
        for piece, style, _ in line.render(console):
            colour = style.color.get_truecolor(THEME).hex if style and style.color else "#dce0e8"
            paint = f'fill="{colour}"' + (' opacity=".55"' if style and style.dim else "")
            for kind, letters in groupby(piece, key=lambda c: c if c in BLOCKS + "─━ " else ""):
                run = "".join(letters)
                x, width = MARGIN + column * WIDTH, len(run) * WIDTH
                column += len(run)
                if not kind:
                    bold = ' font-weight="bold"' if style and style.bold else ""
                    xs = " ".join(map(str, range(x, x + width, WIDTH)))
                    shapes.append(f'<text x="{xs}" y="{bottom - 5}" {paint}{bold}>{escape(run)}</text>')
                elif kind != " ":
                    height = {"─": 1, "━": 5}.get(kind) or HEIGHT * (BLOCKS.index(kind) + 1) / 8
                    y = bottom - height if kind in BLOCKS else bottom - (HEIGHT + height) / 2
                    shapes.append(f'<rect x="{x}" y="{y:g}" width="{width}" height="{height:g}" {paint}/>')
    size = f'width="{COLUMNS * WIDTH + 2 * MARGIN}" height="{LINES * HEIGHT + 2 * MARGIN}"'
    font = 'font-family="\'DejaVu Sans Mono\', Menlo, Consolas, monospace" font-size="15"'
    box = f'viewBox="0 0 {COLUMNS * WIDTH + 2 * MARGIN} {LINES * HEIGHT + 2 * MARGIN}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {box} {font}><rect {size} rx="8" fill="rgb{PAPER}"/>'
    return "\n".join([head, '<g shape-rendering="crispEdges">', *shapes, "</g></svg>\n"])


if __name__ == "__main__":
    (CHECKOUT / "docs/watch.svg").write_text(draw(capture()), encoding="utf-8")
