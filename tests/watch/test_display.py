"""The live view, in tmux too, and the HTML report in a browser."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest
from rich.text import Text

from cpulaunch.settings import Settings
from cpulaunch.watch import panel
from cpulaunch.watch.diagnose import judge
from cpulaunch.watch.page import page
from cpulaunch.watch.report import as_json, checked_report_path, write_report
from tests.machines import machine
from tests.running import CPULAUNCH, PRELUDE, wait_until
from tests.watch.histories import history, second

HOSTILE = "train.py '</script><script>document.title=\"run\"</script>' [red]\x1b[2J"


def screen(seen, columns, room):
    lines = panel.ansi_lines(panel.compose(seen, judge(seen, seen.timeline.frames), columns, room), columns)
    assert "\x1b[2J" not in "".join(lines)
    return [Text.from_ansi(line).plain for line in lines]


@pytest.mark.parametrize("size", [(40, 8), (80, 16), (200, 40)])
@pytest.mark.parametrize(("shape", "ddp"), [((1, 2, 1), None), ((2, 64, 2), "socket"), ((8, 32, 4), 64)])
def test_the_panel_fits_its_room(size, shape, ddp):
    use = second(2, 2, waiting=0.6, batch_blocked=0.2)
    lines = screen(history(machine(*shape), use, workers=2, settings=Settings(ddp=ddp), command=HOSTILE), *size)
    assert max(map(len, lines)) <= size[0]
    assert len(lines) <= size[1]
    assert any(line.startswith("rank 0") for line in lines)
    assert any(line.startswith("verdict") for line in lines)


def test_the_panel_of_two_sockets_shows_everything_at_80_by_24():
    use = second(28, 2, waiting=0.6, batch_blocked=0.19)
    pages = {0: 3 << 30, 1: 1 << 30}
    seen = history(machine(2, 28, 2), use, workers=2, settings=Settings(ddp="socket"), pages=pages)
    text = "\n".join(screen(seen, 80, 24 * 2 // 3 + 2))
    assert f"socket 1  {'▄' * 28}  50%" in text
    assert "memory 3.0 GiB local, 1.0 GiB remote" in text
    assert "28 working on 28-55 · plan: 28 on 28-55" in text
    assert "●● 2 busy" in text
    assert "100 ms a step = 40 ms compute + 60 ms waiting for data" in text
    assert "→ --workers 6" in text


def test_the_panel_shows_the_balance_of_shards():
    use = second(16, split_passes=20, whole_calls=1, split_seconds=0.8, shard_idle_seconds=0.2)
    lines = screen(history(machine(2, 8, 1), use, shard_seconds=(0.02, 0.04)), 100, 24)
    assert "  shards  ▄█ shards wait 25% of their time for the slowest, 5 calls ran unsplit" in lines


@pytest.mark.parametrize("ending", [".json", ".html"])
def test_a_report_of_format_1_still_opens_and_has_no_key_that_new_ones_lack(tmp_path, ending):
    released = Path(__file__).with_name("format1") / f"report{ending}"
    text = released.read_text()
    old = json.loads(text if ending == ".json" else re.search(r'id="report">(.*?)</script>', text)[1])
    assert f"<code>{old['findings'][0]['flags']}</code>" in page(old)

    path = checked_report_path(shutil.copy(released, tmp_path))  # a new run may replace it
    seen = history(machine(1, 2, 1), second(2, 2, waiting=0.6, batch_blocked=0.19), workers=2)
    verdict = judge(seen, seen.timeline.frames)
    write_report(path, seen, verdict, 0)
    assert checked_report_path(str(path)) == path
    assert keys(old) <= keys(json.loads(json.dumps(as_json(seen, verdict, 0))))


def keys(value, above=""):
    if isinstance(value, dict):
        return {path for key, part in value.items() for path in (f"{above}.{key}", *keys(part, f"{above}.{key}"))}
    return {path for part in value for path in keys(part, above)} if isinstance(value, list) else set()


def test_the_sparkline_stacks_waiting_on_compute():
    top, bottom = panel.sparkline([(0.1, 0.0), (0.2, 0.1)], rows=2)
    assert (top.plain, bottom.plain) == (" █", "██")
    assert (top.spans[-1].style, [span.style for span in bottom.spans]) == ("yellow", ["cyan"])


@pytest.fixture
def tmux(tmp_path):
    if not shutil.which("tmux"):
        pytest.skip("needs tmux")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:

        def run(*words):
            argv = ["tmux", "-u", "-f", os.devnull, "-S", f"{folder}/socket", *words]
            env = {**os.environ, "LC_ALL": "C.UTF-8"}
            return subprocess.run(argv, env=env, check=True, capture_output=True, text=True).stdout

        run(
            "new-session",
            "-d",
            "-x",
            "80",
            "-y",
            "24",
            "-c",
            tmp_path,
            "env",
            "PS1=prompt> ",
            "bash",
            "--norc",
        )
        yield run
        for process in psutil.Process(int(run("display", "-p", "#{pane_pid}"))).children():
            process.kill()
        run("kill-server")


def test_on_a_terminal_the_jobs_output_keyboard_and_job_control_work(tmux, tmp_path):
    script = """
for line in sys.stdin:
    for number in range(30):
        print(f"{line.strip()} {number} {sys.stdout.isatty()}", flush=True)
        time.sleep(0.005)
"""
    (tmp_path / "job.py").write_text(PRELUDE + script)

    def shows(pattern, gone=None):
        def look():
            text = tmux("capture-pane", "-p")
            return re.search(pattern, text, re.DOTALL) and not (gone and gone in text)

        wait_until(look, pattern, patience=60)

    def scrolls_whole_screen():
        lines = tmux("display", "-p", "#{scroll_region_upper} #{scroll_region_lower} #{pane_height}").split()
        return (int(lines[0]), int(lines[1]) + 1) == (0, int(lines[2]))

    command = shlex.join([*CPULAUNCH, "--watch", "--watch-interval", "50ms", "job.py"])
    tmux("send-keys", command, "Enter")
    shows("── cpulaunch job.py .*socket 0.*rank 0.*threads")
    tmux("send-keys", "one", "Enter")
    shows("one 29 True.*── cpulaunch")

    tmux("send-keys", "C-z")
    shows("Stopped", gone="socket 0")
    wait_until(scrolls_whole_screen, "the terminal to be given back")
    tmux("send-keys", "fg", "Enter")
    shows("── cpulaunch")
    tmux("resize-window", "-x", "100", "-y", "30")
    shows(r"── cpulaunch job.py ─{68} \d\d:\d\d:\d\d ──")
    tmux("send-keys", "two", "Enter")
    shows("two 29 True.*── cpulaunch")

    tmux("send-keys", "C-c")
    shows("KeyboardInterrupt.*verdict after.*prompt>", gone="socket 0")
    assert scrolls_whole_screen()
    scrollback = tmux("capture-pane", "-p", "-S", "-")
    assert re.findall(r"^(\w+ \d+) True$", scrollback, re.MULTILINE) == [
        f"{word} {number}" for word in ("one", "two") for number in range(30)
    ]
    assert scrollback.count("KeyboardInterrupt") == 1


def test_the_html_report_stands_alone_and_keeps_text_as_text(tmp_path):
    seen = history(machine(2, 28, 2), second(56, 2, waiting=0.6, batch_blocked=0.19), workers=2, command=HOSTILE)
    for name in ("r.html", "r.json"):
        write_report(tmp_path / name, seen, judge(seen, seen.timeline.frames), 0)
    page = (tmp_path / "r.html").read_text()
    carried = re.search(r'id="report">(.*?)</script>', page)[1]
    assert json.loads(carried) == json.loads((tmp_path / "r.json").read_text())
    assert not re.search(r"(src|href)=|url\(|@import", page)

    browser = shutil.which("chromium")
    if not browser:
        pytest.skip("needs chromium")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += [
        "--disable-background-networking",
        "--disable-component-update",
        f"--user-data-dir={tmp_path}/user",
    ]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    argv = [browser, *flags, "--dump-dom", (tmp_path / "r.html").as_uri()]
    dom = subprocess.run(argv, capture_output=True, text=True, check=True, timeout=180).stdout
    assert "<title>cpulaunch: train.py '&lt;/script&gt;" in dom
    assert dom.count("<script") == 1
    assert "<code>--workers 6</code>" in dom
    assert re.findall(r'aria-label="(.*?)"', dom) == [
        "Mean step time",
        "The last 100 steps, one by one",
        "Load of each CPU",
        "CPUs in use by the job",
    ]
