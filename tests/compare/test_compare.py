"""The command, on a script whose printed speed is set by its environment."""

import csv
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from cpulaunch.cli.compare import _read_flags
from cpulaunch.compare import output, rounds
from cpulaunch.compare.analysis import analyse
from cpulaunch.compare.results import Launch, Results, Run, load_results
from cpulaunch.compare.rounds import pending_runs, run_rounds
from cpulaunch.compare.variants import read_variants
from cpulaunch.model import Target
from cpulaunch.trials.measurement import Method, Observation
from cpulaunch.trials.redaction import Secrets

SCRIPT = """
    speed = os.environ.get("SPEED", "100")
    if speed == "hang" or (speed == "200" and os.path.exists("hold")):
        report("seen/holding", json.loads(os.environ["CPULAUNCH_HOOK_TRIAL"])["folder"])
        time.sleep(170)
    print(int(speed), "it/s")
"""
COMPARE = ("compare", "--metric", r"(\d+) it/s", "--writable", "seen")


@pytest.fixture(autouse=True)
def _seen(tmp_path):
    (tmp_path / "seen").mkdir()


def test_every_variant_gets_its_verdict_in_every_output(launch, tmp_path):
    run = launch(
        *COMPARE, "--rounds", 3, "--vary", "SPEED=50,101,200,broken", "--variant", "a=--threads 1",
        "--variant", "b=--threads=1", "--variant", "far=--cpus 4000", "--json", "r.json", "--csv", "r.csv",
        "--markdown", "r.md", "--html", "new/r.html", "job.py", "two words", script=SCRIPT,
    ).succeeds()  # fmt: skip
    report = json.loads((tmp_path / "r.json").read_text())
    rows = {row["variant"]: row for row in report["variants"]}
    verdicts = {name: (row["verdict"], row["speed"] and round(row["speed"], 2)) for name, row in rows.items()}
    assert verdicts == {
        "plain python": ("baseline", 1),
        "a": ("equivalent", 1),
        "b": ("equivalent", 1),
        "far": ("cannot start", None),
        "SPEED=50": ("slower", 0.5),
        "SPEED=101": ("equivalent", 1.01),
        "SPEED=200": ("faster", 2),
        "SPEED=broken": ("crashed", None),
    }
    assert "same plan here as a" in rows["b"]["note"]
    assert (rows["SPEED=broken"]["failures"], "ValueError" in rows["SPEED=broken"]["note"]) == (2, True)
    assert rows["SPEED=broken"]["traceback"].startswith("Traceback") and "    Traceback (most" in run.out
    assert run.out.splitlines()[-1].strip() == "cpulaunch --env=SPEED=200 job.py 'two words'"
    assert launch(*shlex.split(rows["SPEED=200"]["command"])[1:]).out == "200 it/s\n"
    assert re.search(r"SPEED=200 +█{10} +200 +2.00×", run.out)
    assert "ETA" in run.err
    with open(tmp_path / "r.csv", newline="") as file:
        assert [row["verdict"] for row in csv.DictReader(file)] == [verdict for verdict, _ in verdicts.values()]
    assert "| SPEED=200 | 200 | 2.00× |" in (tmp_path / "r.md").read_text()
    assert "<svg" in (tmp_path / "new/r.html").read_text()


def test_no_output_holds_a_secret(launch, tmp_path):
    text = """
        assert os.environ["DB"].endswith("one") or sys.exit(f"Error: no {os.environ['DB']}, {os.environ['OUTER_KEY']}")
        assert os.environ["HF_TOKEN"] == "it's hunter2"
        print("5 it/s")
    """
    outputs = [word for kind in ("json", "csv", "markdown", "html", "results") for word in (f"--{kind}", f"out/{kind}")]
    words = ["compare", "--rounds", 1, "--metric", r"(\d+) it/s", "--env", "HF_TOKEN=it's hunter2", *outputs]
    words += [
        "--env=DB=pg://me:hunter2@one",
        "--vary",
        "DB=pg://a:hunter2@one,pg://b:hunter2@two",
        "--env=MAX_TOKENS=4096",
    ]
    for script in (text, None):  # The second resumes, under the names without the secrets.
        run = launch(*words, "job.py", "--api-key", "hunter2", script=script, env={"OUTER_KEY": "hunter2!"}).succeeds()
        texts = [run.out + run.err, *(path.read_text() for path in (tmp_path / "out").iterdir())]
        assert len(texts) == 6 and not any("hunter2" in text for text in texts)
    rows = json.loads((tmp_path / "out/json").read_text())["variants"]
    assert [(row["variant"], row["runs"]) for row in rows[1:]] == [("DB=REDACTED2", 1), ("DB=REDACTED3", 0)]
    assert "MAX_TOKENS=4096" in rows[1]["command"]


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        *((text, True) for text in ("PGPASSWORD=abc", "wandb_api_key=1234", "X=hf_" + "a" * 30, "Y=" + "0f" * 20)),
        *((text, False) for text in ("TOKENIZERS_PARALLELISM=false", "KMP_AFFINITY=granularity=fine,compact,1,0")),
        *((text, False) for text in ("TOKENIZER=bert-base", "PWD=/home/me", "DATA=/scratch/imagenet2012/train/shards")),
    ],
)
def test_what_looks_like_a_secret(text, hidden):
    name, _, value = text.partition("=")
    assert Secrets([(name, value)]).hide(text) == (f"{name}=REDACTED" if hidden else text)
    words = ["--sort-key", "length", "--eos-token=</end>", "--revision", "0f" * 20, "--hub-token=abcdefg"]
    assert Secrets([], words).hide(" ".join(words)).count("REDACTED") == 1


def test_a_hung_variant_is_a_row_and_a_failed_plain_python_is_no_baseline(launch):
    script = "assert 'SPEED' in os.environ\n" + SCRIPT.replace("\n    ", "\n")
    run = launch(
        *COMPARE,
        "--rounds",
        2,
        "--timeout",
        12,
        "--vary",
        "SPEED=1,hang",
        "--json",
        "-",
        "job.py",
        script=script,
    )
    rows = [(row["verdict"], row["failures"]) for row in run.json()["variants"]]
    assert rows == [("crashed", 2), ("baseline", 0), ("hung", 1)]
    assert run.leaves_nothing()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interruption_loses_nothing_and_the_same_command_resumes(launch, tmp_path, number):
    (tmp_path / "hold").touch()
    words = (*COMPARE, "--rounds", 2, "--seed", 4, "--vary", "SPEED=150,200", "job.py")
    run = launch(*words, script=SCRIPT)
    folder = run.value("seen/holding")
    run.process.send_signal(number)
    assert run.status == 128 + number
    assert run.leaves_nothing()
    assert os.path.exists(folder) == (number == signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)
    (path,) = (tmp_path / "cpulaunch-results").iterdir()
    saved = json.loads(path.read_text())
    assert (saved["version"], saved["finished"], bool(saved["runs"])) == (1, False, True)
    (tmp_path / "hold").unlink()
    assert "resuming" in launch(*words).succeeds().err
    resumed = json.loads(path.read_text())
    assert resumed["runs"][: len(saved["runs"])] == saved["runs"]
    assert (len(resumed["runs"]), resumed["finished"]) == (6, True)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--vary", "alocator=glibc"], "did you mean 'allocator'"),
        (["--vary", "threads=1,many"], "'many' is not allowed"),
        (["--vary", "A_B=1,2,3,4,5,6,7,8,9", "--vary", "C_D=1,2,3,4,5,6,7,8"], "limit is 64"),
        (["--variant", "a=--threads 1", "--variant", "a=--smt"], "rename one"),
        (["--variant", "a=threads 1"], "is not a flag"),
        (["--metric", "("], "not a regular expression"),
        (["--results", "mine.txt"], "holds no results"),
        (["--json", "job.py"], "would overwrite"),
        (["--html", "mine.txt/r.html"], "cannot write"),
        (["--resume"], "has no runs"),
    ],
)
def test_bad_input_is_one_line_and_starts_nothing(launch, tmp_path, words, complaint):
    (tmp_path / "mine.txt").write_text("mine")
    run = launch("compare", *words, "job.py", script="")
    assert (run.status, len(run.err.splitlines())) == (2, 1)
    assert complaint in run.err
    assert (tmp_path / "mine.txt").read_text() == "mine"


def test_grids_and_named_variants_as_users_type_them():
    grid = [" Huge_Pages ", "KMP_AFFINITY=granularity=fine,compact; default"]
    named = ["OMP_SCHEDULE=STATIC --smt", "x=--env A_B=1", "default"]
    raw = {"env": (("KMP_AFFINITY", "granularity=fine,compact"),)}
    assert [values for _, values in read_variants(named, grid, _read_flags)] == [
        None,
        {"env": (("OMP_SCHEDULE", "STATIC"),), "smt": True},
        {"env": (("A_B", "1"),)},
        {},
        {"huge_pages": False, **raw},
        {"huge_pages": False},
        {"huge_pages": True, **raw},
        {"huge_pages": True},
    ]


def made_up(speeds, method=Method("steps")):
    runs = [
        Run(number, name, Observation("ok", value, "samples/s"))
        for name, values in speeds.items()
        for number, value in enumerate(values)
    ]
    launches = [Launch(name, f"cpulaunch {name}") for name in speeds]
    return Results("", "train.py", "a machine", "today", method, 4, 0, launches, runs, finished=True)


def test_results_of_format_1_open_and_resume(tmp_path):
    path = Path(__file__).with_name("results-format-1.json")
    results = load_results(path)
    assert json.loads(json.dumps(results.to_json())) == json.loads(path.read_text())
    assert analyse(results).conclusion == "Fastest: SPEED=200, 2.00× plain python (2.00 to 2.00)."
    results.rounds, asked = 3, []
    del results.runs[-2:]

    def measure(names):
        asked.append(sorted(names))
        return [(name, Observation("ok", 200 if name == "SPEED=200" else 100, "metric")) for name in names]

    run_rounds(results, measure, lambda run, left: None)
    assert asked == [["SPEED=200"], ["a"], ["SPEED=200", "a", "plain python"]]
    assert (results.finished, len(analyse(results).winner.values)) == (True, 3)


def test_the_digest_of_a_comparison_is_that_of_format_1(tmp_path, monkeypatch):
    """By it, the same command finds the results that an earlier release left unfinished."""
    monkeypatch.chdir(tmp_path)
    stored = load_results(Path(__file__).with_name("results-format-1.json"))
    (tmp_path / "job.py").touch()
    os.utime("job.py", ns=(0, 10**18))
    monkeypatch.setattr(rounds, "_launches", lambda *_: stored.launches)
    experiment = SimpleNamespace(
        target=Target("script", "job.py"),
        machine=stored.machine,
        job=SimpleNamespace(python="/usr/bin/python3"),
        runner=SimpleNamespace(method=stored.method),
    )
    assert rounds.new_results(experiment, [], 2, 1).experiment == stored.experiment


def test_in_turns_the_drift_of_the_machine_is_not_noise():
    results = made_up({"plain": [10, 14, 9, 15], "quick": [11, 15.5, 9.85, 16.5]})
    assert "noisy" in analyse(results).remarks[0]
    results.runs = [replace(run, result=replace(run.result, traits={"turns": True})) for run in results.runs]
    report = analyse(results)
    assert (report.remarks, report.noise < 0.01, report.winner.name) == ([], True, "quick")


@pytest.mark.parametrize(("spread", "round_seconds", "added"), [(0.001, 5, 0), (0.1, 5, 2), (0.1, 30, 0)])
def test_noisy_turns_get_more_rounds_within_two_minutes(spread, round_seconds, added):
    results = made_up({"plain": [1, 1, 1, 1], "other": [1 + spread, 1 - spread] * 2})
    results.runs = [replace(run, result=replace(run.result, traits={"turns": True})) for run in results.runs]
    assert (rounds.add_round_if_noisy(results, round_seconds), results.finished) == (added, not added)


def test_each_round_has_every_variant_in_another_order():
    order = pending_runs(made_up({name: [] for name in "abcdef"}))
    rounds = ["".join(name for number, name in order if number == wanted) for wanted in range(4)]
    assert {"".join(sorted(names)) for names in rounds} == {"abcdef"}
    assert len(set(rounds)) == 4


def test_less_wall_time_is_faster_and_noise_is_named():
    report = analyse(made_up({"plain": [10, 14, 9, 15], "quick": [5, 7.1, 4.4, 7.5]}, Method("wall")))
    assert (report.winner.name, round(report.winner.ratio.estimate, 1)) == ("quick", 2.0)
    assert "noisy" in report.remarks[0]


@pytest.mark.parametrize(("second_loss", "shift"), [(2.0, 0.5), (2.5, None)])
def test_the_loss_is_compared_only_where_the_script_is_seeded(second_loss, shift):
    results = made_up({"plain": [], "other": []})
    for number, name, loss in (0, "plain", 2.0), (1, "plain", second_loss), (0, "other", 3.0):
        results.runs.append(Run(number, name, Observation("ok", 1.0, losses=(loss,))))
    assert analyse(results).rows[1].loss_shift == shift


def test_a_near_tie_for_first_place_is_said():
    report = analyse(made_up({"plain": [1, 1, 1, 1], "a": [2, 2.1, 2, 2.1], "b": [2.1, 2, 2.1, 1.95]}))
    assert report.conclusion.endswith("It is not shown to beat b.")


HOSTILE = '=1+1 | </td><img src=x onerror="document.title=1"> ```'


def test_names_stay_text_in_csv_and_markdown():
    report = analyse(made_up({"plain": [1, 1], HOSTILE: [2, 2]}))
    assert list(csv.reader(output.to_csv(report).splitlines()))[2][0] == "'" + HOSTILE
    markdown = output.to_markdown(report)
    assert "| =1+1 \\| \\</td\\>" in markdown
    assert "\n````sh\n" in markdown


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_draws_in_a_browser(tmp_path):
    html = output.to_html(analyse(made_up({"plain": [10, 11, 10], HOSTILE: [20, 22.1, 20], "none": []})))
    assert not re.search(r"<script|<link|url\(|https?:", html)
    (tmp_path / "report.html").write_text(html, encoding="utf-8")
    (tmp_path / "probe.html").write_text("""
        <iframe src="report.html" width="1000" height="1400" onload="
          const page = this.contentDocument, all = query => [...page.querySelectorAll(query)];
          const boxes = query => all(query).map(node => node.getBoundingClientRect());
          document.body.textContent = 'SEEN' + JSON.stringify({
            images: all('img').length, name: all('td')[8].textContent.length,
            marks: boxes('circle.mark').map(box => box.x),
            runs: boxes('circle.run').filter(box => box.width > 4).length,
            colour: getComputedStyle(all('circle.mark')[1]).fill, overflow: page.body.scrollWidth > 1000});
        "></iframe>""")
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
    flags += " --disable-sync --allow-file-access-from-files --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    command = [
        "chromium",
        *flags.split(),
        f"--user-data-dir={tmp_path}/browser",
        (tmp_path / "probe.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=180).stdout
    seen = json.loads(re.search(r"SEEN(\{.*\})", dom)[1])
    plain, faster = seen.pop("marks")
    assert faster > plain + 300
    assert seen == {
        "images": 0,
        "name": len(HOSTILE),
        "runs": 6,
        "colour": "rgb(26, 138, 74)",
        "overflow": False,
    }
