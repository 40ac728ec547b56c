"""A signal never costs the script its checkpoint."""

import os
import pickle
import signal
import subprocess
import sys
import time
import zipfile

import pytest

from cpulaunch._hook.walltime import saves
from cpulaunch.launch.hooks import hook_variables
from tests.batch.support import PATIENCE, clean_environment, signal_every_process, text_of, wait_for, write

SLOW_STATE = """
import os, signal, sys, time
class Slow:
    def __reduce__(self):
        open("saving", "a").close()
        while not os.path.exists("signalled"):
            time.sleep(0.02)
        time.sleep(float(os.environ.get("LINGER", 0.5)))
        return (str, ("whole",))
"""


@pytest.fixture
def start(tmp_path):
    """Runs a script with the hook alone, as a rank on any node has it."""
    started = []

    def run(source, **variables):
        write(tmp_path / "slow.py", SLOW_STATE)
        config = {
            "warning": signal.SIGUSR1,
            "stop_signals": [signal.SIGUSR1, signal.SIGTERM],
            "time_to_save": 600,
        }
        env = {**clean_environment(tmp_path), **hook_variables({"walltime": config}, {}), **variables}
        started.append(subprocess.Popen([sys.executable, write(tmp_path / "train.py", source)], cwd=tmp_path, env=env))
        return started[-1]

    yield run
    for process in started:
        if process.poll() is None:
            signal_every_process(process.pid, signal.SIGKILL)
            process.wait()


def interrupt_save(process, folder, number):
    wait_for(lambda: (folder / "saving").exists() or process.poll() is not None)
    signal_every_process(process.pid, number)
    (folder / "signalled").touch()
    return process.wait(PATIENCE)


def saved_object(path):
    with zipfile.ZipFile(path) as archive:
        return pickle.loads(archive.read(f"{path.stem}/data.pkl"))


def test_without_a_handler_every_file_of_the_checkpoint_is_finished(start, tmp_path):
    process = start("""
        import torch
        from slow import Slow
        weight = torch.ones(1, requires_grad=True)
        for step, batch in enumerate(torch.utils.data.DataLoader(range(10**6), num_workers=2)):
            (weight * batch).sum().backward()
            if step >= 3:
                torch.save([step, Slow()], "model.pt")
                torch.save(step, "optimizer.pt")
    """)
    assert interrupt_save(process, tmp_path, signal.SIGTERM) == 128 + signal.SIGTERM
    assert saved_object(tmp_path / "model.pt") == [3, "whole"]
    assert saved_object(tmp_path / "optimizer.pt") == 3


def test_a_file_written_without_torch_is_finished(start, tmp_path):
    source = """
        import itertools, pickle, time
        from slow import Slow
        for step in itertools.count():
            time.sleep(0.3)
            with open("state.pkl", "wb") as file:
                pickle.dump([step, Slow()], file)
    """
    assert interrupt_save(start(source, LINGER="1"), tmp_path, signal.SIGUSR1) == 128 + signal.SIGUSR1
    assert pickle.loads((tmp_path / "state.pkl").read_bytes())[1] == "whole"


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_a_signal_while_python_shuts_down_costs_neither_the_status_nor_a_buffer(start, tmp_path, number):
    process = start(f"""
        import os
        class Late:
            def __del__(self, kill=os.kill, pid=os.getpid(), log=open("log", "w")):
                log.write("last words")
                kill(pid, {int(number)})
                log.close()
        late = Late()
    """)
    assert (process.wait(PATIENCE), text_of(tmp_path / "log")) == (0, "last words")


def test_a_handler_waits_for_the_save_in_progress_and_sigkill_leaves_the_previous_file(start, tmp_path):
    process = start("""
        import os, signal, torch
        from slow import Slow
        class Fatal:
            def __reduce__(self):
                os.kill(os.getpid(), signal.SIGKILL)
        signal.signal(signal.SIGUSR1, lambda *_: torch.save(Fatal(), f="model.pt"))
        torch.save(Slow(), "model.pt")
    """)
    assert interrupt_save(process, tmp_path, signal.SIGUSR1) == -signal.SIGKILL
    assert saved_object(tmp_path / "model.pt") == "whole"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_loader_workers_outlast_a_term_to_every_process_and_still_end(start, tmp_path, method):
    process = start(f"""
        import signal, torch
        from slow import Slow
        if __name__ == "__main__":
            signal.signal(signal.SIGTERM, lambda *_: None)
            options = dict(num_workers=1, multiprocessing_context="{method}")
            batches = iter(torch.utils.data.DataLoader(range(10**6), **options))
            next(batches)
            torch.save(Slow(), "model.pt")
            torch.save([int(next(batches)) for _ in range(9)], "after.pt")
            worker = batches._workers[0]
            torch.utils.data._utils.signal_handling._remove_worker_pids(id(batches))
            batches._worker_pids_set = False
            worker.terminate()
            worker.join()
            raise SystemExit(worker.exitcode)
    """)
    assert interrupt_save(process, tmp_path, signal.SIGTERM) == 0
    assert saved_object(tmp_path / "after.pt") == list(range(1, 10))


def test_the_script_sees_its_own_handlers_and_a_doubled_signal_once(start):
    process = start("""
        import asyncio, multiprocessing, os, signal, time
        assert signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        calls = []
        def handler(number, frame):
            calls.append(number)
            os.kill(os.getpid(), number)
        assert signal.signal(signal.SIGUSR1, handler) is signal.SIG_DFL
        assert signal.getsignal(signal.SIGUSR1) is handler
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        child.start()
        time.sleep(0.2)
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM
        os.kill(os.getpid(), signal.SIGUSR1)
        assert calls == [signal.SIGUSR1]
        async def main():
            seen = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, seen.set)
            os.kill(os.getpid(), signal.SIGTERM)
            await seen.wait()
        asyncio.run(main())
    """)
    assert process.wait(PATIENCE) == 0


def test_a_handler_that_signals_itself_to_die_does_die(start, tmp_path):
    process = start("""
        import os, signal, time
        def handler(number, frame):
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
        signal.signal(signal.SIGTERM, handler)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(600)
    """)
    assert process.wait(PATIENCE) == 128 + signal.SIGTERM


@pytest.mark.parametrize(
    "wrapper",
    [
        "import subprocess, sys; sys.exit(subprocess.call(f'{sys.executable} inner.py; exit $?', shell=True))",
        "import multiprocessing as mp; p = mp.get_context('fork').Process(target=__import__, args=['inner'])\n"
        "p.start(); p.join(); raise SystemExit(p.exitcode)",
    ],
)
def test_a_python_wrapper_passes_the_warning_on_and_outlasts_the_save(start, tmp_path, wrapper):
    inner = """
        import signal, sys, time, torch
        def save(*_):
            time.sleep(3)  # longer than an idle script is given
            sys.exit(7)
        torch.nn.Linear(1, 1)
        signal.signal(signal.SIGUSR1, save)
        open("training", "w").close()
        time.sleep(600)
    """
    write(tmp_path / "inner.py", inner)
    process = start(wrapper)
    wait_for((tmp_path / "training").exists)
    process.send_signal(signal.SIGUSR1)
    assert process.wait(PATIENCE) == 7


def replace_with(text, path):
    def put(draft):
        with open(draft, "w") as file:
            file.write(text)

    return saves._write_draft_then_rename(str(path), put)


def test_replacing_keeps_links_and_modes_and_leaves_no_draft(tmp_path):
    real, link = tmp_path / "real.pt", tmp_path / "last.pt"
    real.write_text("old")
    real.chmod(0o640)
    link.symlink_to(real)
    assert replace_with("new", link)
    assert (text_of(real), link.is_symlink(), real.stat().st_mode & 0o777) == ("new", True, 0o640)
    assert sorted(os.listdir(tmp_path)) == ["last.pt", "real.pt"]


def test_what_a_rename_would_change_is_written_in_place(tmp_path):
    (tmp_path / "a.pt").write_text("old")
    os.link(tmp_path / "a.pt", tmp_path / "b.pt")
    for text in "longer", "new":
        assert replace_with(text, tmp_path / "a.pt") and text_of(tmp_path / "b.pt") == text
    os.mkfifo(tmp_path / "pipe")
    for name in ("pipe", "missing/a.pt"):
        assert not replace_with("new", tmp_path / name)


def test_a_full_disk_never_costs_the_previous_checkpoint(launch, tmp_path):
    in_a_small_disk = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m,nr_inodes=16 none disk && "$@"', "-"]
    (tmp_path / "disk").mkdir()
    if launch(command=[*in_a_small_disk, "true"]).status:
        pytest.skip("needs namespaces")
    source = """
        import contextlib, itertools, torch, safetensors.torch as safe
        def kept(save, load, path, size):
            try:
                save({"x": torch.zeros(size)}, path)
            except Exception:
                return load(path)["x"].tolist() == [1] * 50_000
        small = {"x": torch.ones(50_000)}
        torch.save(small, "disk/a.pt"), torch.save(small, "disk/linked.pt"), safe.save_file(small, "disk/b")
        os.link("disk/linked.pt", "disk/other.pt")
        results = [kept(torch.save, torch.load, "disk/a.pt", 200_000)]
        results.append(kept(safe.save_file, safe.load_file, "disk/b", 200_000))
        results.append(kept(torch.save, torch.load, "disk/linked.pt", 100_000))  # the draft fits, and its copy not
        with contextlib.suppress(OSError):
            for name in itertools.count():
                open(f"disk/{name}", "w").close()
        report("kept", [*results, kept(torch.save, torch.load, "disk/a.pt", 1)])  # no room for the draft's folder
    """
    config = {"warning": signal.SIGUSR1, "stop_signals": [signal.SIGUSR1], "time_to_save": 600}
    env = hook_variables({"walltime": config}, {})
    run = launch("job.py", script=source, command=[*in_a_small_disk, sys.executable], env=env).succeeds()
    assert (run.value("kept"), run.err.count("the previous file is kept")) == ([True] * 4, 4)


def test_a_failed_save_keeps_the_previous_file(tmp_path):
    (tmp_path / "a.pt").write_text("old")

    def fail(draft):
        raise RuntimeError("cannot pickle")

    with pytest.raises(RuntimeError, match="cannot pickle"):
        saves._write_draft_then_rename(str(tmp_path / "a.pt"), fail)
    assert (os.listdir(tmp_path), text_of(tmp_path / "a.pt")) == (["a.pt"], "old")


def test_a_warning_after_a_term_wakes_a_sleeping_script(start, tmp_path):
    process = start("""
        import signal, sys, time
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
        open("ready", "w").close()
        time.sleep(600)
    """)
    wait_for((tmp_path / "ready").exists)
    process.terminate()
    wait_for(lambda: len(os.listdir(f"/proc/{process.pid}/task")) > 1)
    time.sleep(0.5)  # until it sleeps again
    # Of two signals that come together, the kernel offers one to another thread. Naming that thread does the same.
    os.kill(max(set(map(int, os.listdir(f"/proc/{process.pid}/task"))) - {process.pid}), signal.SIGUSR1)
    assert process.wait(PATIENCE) == 7
