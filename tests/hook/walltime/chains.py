"""Chains of jobs, each a fork of this process, since importing a framework costs more than they do.

python chains.py FRAMEWORK [SCENARIO...]
"""

import errno
import glob
import itertools
import json
import os
import signal
import sys
import traceback
from pathlib import Path

import torch
import trainings
from _cpulaunch_hook import walltime
from _cpulaunch_hook.core import safety
from _cpulaunch_hook.walltime import position, training

FRAMEWORK = sys.argv[1]
train = getattr(trainings, f"with_{FRAMEWORK}")
SCENARIOS, RUNS = [], itertools.count()
WARNED = 128 + signal.SIGUSR1


def scenario(*frameworks):
    return SCENARIOS.append if not frameworks or FRAMEWORK in frameworks else lambda function: None


class Job:
    """Runs `script(tick)`, which is warned in its batch number `warn_at`. Without a `chain` it has no hook."""

    def __init__(self, script, warn_at=None, chain="chain", number=signal.SIGUSR1, seed=0):
        run, ticks = next(RUNS), itertools.count(1)

        def tick():
            Path("ticks").write_text(str(count := next(ticks)))
            if count == warn_at:
                os.kill(os.getpid(), number)

        Path("ticks").write_text("0")
        if os.fork() == 0:
            os.dup2(os.open("said", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
            safety._first_pid = os.getpid()
            torch.manual_seed(seed)
            if chain:
                config = {"warning": signal.SIGUSR1, "stop_signals": [signal.SIGUSR1, signal.SIGTERM]}
                config["chain"] = {"folder": os.path.abspath(chain), "run": str(run), "launch": ""}
                walltime.install({**config, "time_to_save": 600})
            try:
                Path("result").write_text(json.dumps(script(tick)))
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        self.status = os.waitstatus_to_exitcode(os.wait()[1])
        self.said, self.ticks = Path("said").read_text(), int(Path("ticks").read_text())
        assert self.status != 1 and "switched off" not in self.said, self.said
        self.result = json.loads(Path("result").read_text()) if self.status == 0 else None


def plainly(script):
    os.mkdir(folder := f"plain{next(RUNS)}")
    os.chdir(folder)
    job = Job(script, chain=None)
    job.files = own_checkpoints()
    os.chdir("..")
    return job


def own_checkpoints():
    return sorted(glob.glob("out/checkpoint-*") + glob.glob("lightning_logs/*/checkpoints/*"))


def assert_like_one_run(script, *warnings, same_files=True, **options):
    """The same bits, from the same number of batches."""
    plain = plainly(script)
    jobs = [Job(script, warn_at, **options) for warn_at in (*warnings, None)]
    assert [bool(job.status) for job in jobs] == [True] * len(warnings) + [False], [job.said for job in jobs]
    assert sum(job.ticks for job in jobs) == plain.ticks, ([job.ticks for job in jobs], jobs[-1].said)
    assert jobs[-1].result == plain.result, (jobs[-1].result[-5:], plain.result[-5:])
    assert not same_files or own_checkpoints() == plain.files, (own_checkpoints(), plain.files)
    return jobs


@scenario()
def in_the_middle_of_a_step_and_at_the_end_of_an_epoch():
    jobs = assert_like_one_run(train, 3, 4, 6, 7)
    assert [job.status for job in jobs[:-1]] == [WARNED] * 4
    assert "saved step 2 in" in jobs[0].said and "resuming at step 2" in jobs[1].said
    assert len(glob.glob("**/_cpulaunch/*", recursive=True)) == 1


@scenario()
def on_term_and_with_a_limit_of_steps():
    assert_like_one_run(lambda tick: train(tick, max_steps=10), 5, 8, number=signal.SIGTERM)


@scenario()
def with_workers():
    options = {"dataloader_num_workers": 1} if FRAMEWORK == "transformers" else {"loader": {"num_workers": 1}}
    assert_like_one_run(lambda tick: train(tick, **options), 13)


@scenario()
def past_the_time_for_replaying_the_order_of_samples_still_holds():
    def script(tick):
        position.REPLAY_SECONDS, loaded = 0, trainings.Noisy.__getitem__

        def load(data, index):
            with open("loaded", "a") as file, torch.random.fork_rng():
                file.write("x")
                torch.manual_seed(index)
                return loaded(data, index)

        trainings.Noisy.__getitem__, trainings.Noisy.__len__ = load, lambda data: len(data.rows)
        create = trainings.Noisy.__init__
        trainings.Noisy.__init__ = lambda data, size, fold=0: create(data, size * 4 if size > 4 else size, fold)
        if FRAMEWORK == "transformers":
            return train(tick, dataloader_num_workers=1, num_train_epochs=1)
        return train(tick, loader={"num_workers": 1, "persistent_workers": True}, max_epochs=2)

    assert_like_one_run(script, 26, *[34] * (FRAMEWORK == "lightning"))
    assert len(Path("loaded").read_text()) < len(next(Path().glob("plain*/loaded")).read_text()) * 1.7


@scenario()
def several_models_in_a_row():
    jobs = assert_like_one_run(lambda tick: [train(tick, fold) for fold in range(3)], 30, 30, same_files=False)
    assert jobs[-1].said.count("restoring the finished training") == 2


@scenario()
def a_script_that_skips_the_models_that_it_has_finished():
    def script(tick):
        for fold in range(2):
            if not os.path.exists(f"fold{fold}"):
                torch.manual_seed(0)
                Path(f"fold{fold}").write_text(json.dumps(train(tick, fold)))
        return [Path(f"fold{fold}").read_text() for fold in range(2)]

    assert_like_one_run(script, 30, same_files=False)


@scenario()
def another_job_or_another_training_starts_anew():
    Job(train, 5)
    assert Job(train, chain="other").ticks == 24
    changed = Job(lambda tick: sys.argv.append("--other") or train(tick))
    assert changed.ticks == 24 and "starts anew" in changed.said and "another command" in changed.said
    assert Job(train, seed=5).ticks == 18  # as in a script without a seed


@scenario()
def the_scripts_own_choice():
    def latest():
        return max(own_checkpoints(), key=lambda path: (os.path.getmtime(path), "last" in path), default=None)

    def script(tick):
        return train(tick, resume=latest())

    assert_like_one_run(script, 13, 2)
    chosen = os.path.abspath(
        min(glob.glob("plain*/out/checkpoint-10") + glob.glob("plain*/**/last.ckpt", recursive=True))
    )
    Job(train, 3, chain="second")
    job = Job(lambda tick: train(tick, resume=chosen), chain="second")
    assert job.ticks == plainly(lambda tick: train(tick, resume=chosen)).ticks < 20
    assert f"the script resumes from {chosen}" in job.said


@scenario()
def a_full_disk_keeps_the_previous_checkpoint():
    def full(tick):
        def fsync(descriptor):
            raise OSError(errno.ENOSPC, "No space left on device")

        os.fsync = fsync
        return train(lambda: tick() or "cannot save" not in Path("said").read_text() or os._exit(9))

    plain = plainly(train)
    Job(train, 3)
    assert "cannot save step 3" in Job(full, 1).said
    last = Job(train)
    assert (last.ticks, last.result) == (20, plain.result)


@scenario()
def a_kill_costs_only_the_steps_since_a_periodic_save():
    def script(tick):
        training._PERIOD_SECONDS = training._PERIOD_IN_SAVES = 0
        return train(tick, **{"max_steps": 4})

    plain = plainly(script)
    Job(script, 6, number=signal.SIGKILL)
    last = Job(script)
    assert (last.ticks, last.result) == (4, plain.result)


@scenario("transformers")
def early_stopping_and_the_best_model():
    options = {"save_strategy": "epoch", "load_best_model_at_end": True, "num_train_epochs": 9, "save_only_model": True}
    assert_like_one_run(lambda tick: [train(tick, fold, patience=2, **options) for fold in (0, 1)], 8, 10, 12)


@scenario("transformers")
def a_script_that_stops_itself_is_not_taken_for_finished():
    from transformers import TrainerCallback

    class Stops(TrainerCallback):
        asked = False

        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= Stops.asked

    def script(tick):
        signal.signal(signal.SIGUSR1, lambda *_: setattr(Stops, "asked", True))
        return train(tick, callbacks=[Stops()])

    assert (Job(script, 3).ticks, Job(script).ticks) == (4, 24)


@scenario("lightning")
def manual_accumulation_and_a_loader_with_its_own_generator():
    def script(tick):
        return train(tick, manual=True, loader={"generator": torch.Generator().manual_seed(3)}, val_check_interval=4)

    assert_like_one_run(script, 4, 10)


@scenario("lightning")
def under_slurm_lightnings_own_handler_saves_nothing_for_other_jobs():
    from lightning.pytorch.plugins.environments import SLURMEnvironment

    assert_like_one_run(lambda tick: train(tick, plugins=[SLURMEnvironment()]), 3)
    assert not glob.glob("hpc_ckpt*")


if __name__ == "__main__":
    torch.set_num_threads(1)
    assert __import__(FRAMEWORK).Trainer  # Transformers imports it lazily
    __import__("torch._dynamo")
    top, failed = Path.cwd(), False
    for function in SCENARIOS:
        if function.__name__ in sys.argv[2:] or not sys.argv[2:]:
            (top / function.__name__).mkdir()
            os.chdir(top / function.__name__)
            try:
                function()
            except Exception:
                failed = True
                traceback.print_exc()
    sys.exit(failed)
