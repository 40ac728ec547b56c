"""Real launches: frameworks, ranks, --fast, signals, forks and the timed choice."""

import signal
import textwrap

import psutil
import pytest

from cpulaunch.process.ports import Reservation
from tests.running import needs_two_cpus, wait_until

pytestmark = needs_two_cpus

PRELUDE = """
import torch
from torch import nn
torch.manual_seed(0)
class Probe(nn.Module):
    "Notes the size of the latest batch where --split does not look."
    def forward(self, x):
        os.environ["SIZE"] = str(len(x))
        return x
def size():
    return int(os.environ["SIZE"])
def weights(model):
    return [value.double().norm().item() for value in model.state_dict().values()]
def train(model, batch, steps=4):
    for _ in range(steps):  # by hand, since an optimizer takes seconds to import
        model.zero_grad()
        model(batch()).sin().mean().backward()
        for weight in model.parameters():
            weight.data -= 0.05 * weight.grad
    return weights(model)
def convnet():
    block = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16)
    return nn.Sequential(*block, nn.MaxPool2d(2), Probe(), nn.Flatten(), nn.Linear(64, 2))
"""


def script(source):
    return PRELUDE + textwrap.dedent(source)


def test_trainer_and_lightning(launch):
    """Each trains twice, since calls from another thread run whole."""
    source = """
        import threading, lightning, transformers
        def with_trainer():
            torch.manual_seed(0)
            config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=20, pad_token_id=0)
            model = transformers.GPT2LMHeadModel(config)
            model.transformer.drop = Probe()
            rows = [(torch.randint(1, 20, (6,)), torch.arange(6) < 2 + row % 5) for row in range(32)]
            data = [dict(input_ids=x, attention_mask=mask.long(), labels=x.where(mask, -100)) for x, mask in rows]
            options = dict(per_device_train_batch_size=4, gradient_accumulation_steps=2, learning_rate=0.1, optim="sgd")
            options = transformers.TrainingArguments("out", num_train_epochs=1, use_cpu=True, report_to=[], **options)
            trainer = transformers.Trainer(model, options, train_dataset=data, eval_dataset=data)
            loss, trained = trainer.train().training_loss, size()
            return [loss, trainer.evaluate()["eval_loss"], *weights(model)], [trained, size()]
        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.save_hyperparameters({"scale": 2})
                self.net = convnet()
            def forward(self, x):
                return self.net(x) * self.hparams.scale
            def training_step(self, x):
                loss = self(x).sin().mean()
                self.log("loss", loss)
                self.trained = size()
                return loss
            def validation_step(self, x):
                self.log("held_out", self(x).mean())
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.05)
        def with_lightning():
            torch.manual_seed(0)
            model, loader = Module(), torch.utils.data.DataLoader(torch.randn(24, 3, 8, 8), 6, shuffle=True)
            trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", logger=False, enable_checkpointing=False)
            trainer.fit(model, loader, loader)
            return [trainer.callback_metrics["held_out"].item(), *weights(model)], [model.trained, size()]
        def both(name):
            numbers, sizes = zip(with_trainer(), with_lightning())
            report(name, [sum(numbers, []), sum(sizes, [])])
        both("split")
        thread = threading.Thread(target=both, args=["whole"])
        thread.start()
        thread.join()
    """
    run = launch("--split", 2, "--spin", 0, "job.py", script=script(source)).succeeds()
    assert (run.value("split")[1], run.value("whole")[1]) == ([2, 4, 3, 3], [4, 8, 6, 6]), run.err
    assert run.value("split")[0] == pytest.approx(run.value("whole")[0], rel=1e-3, abs=1e-5)


def test_inside_each_rank_of_two_nodes(launch):
    source = """
        torch.distributed.init_process_group("gloo")
        def run():
            torch.manual_seed(0)
            model = nn.parallel.DistributedDataParallel(convnet())
            return train(model, lambda: torch.randn(6, 3, 8, 8) + RANK), size()
        split = run()
        with torch.autograd.set_detect_anomaly(True):  # under which calls run whole
            report(f"rank{RANK}", [split, run()])
        torch.distributed.destroy_process_group()
    """
    with Reservation() as port:
        nodes = (
            "--ddp",
            1,
            "--nnodes",
            2,
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            port,
            "--split",
            2,
            "--spin",
            0,
        )
    runs = [launch(*nodes, "--node-rank", 0, "job.py", script=script(source))]
    runs.append(launch(*nodes, "--node-rank", 1, "job.py"))
    for rank, run in enumerate(runs):
        (split, shard), (whole, batch) = run.succeeds().value(f"rank{rank}")
        assert (shard, batch) == (3, 6)
        assert split == pytest.approx(whole, rel=1e-3, abs=1e-5)


def test_with_fast_and_teams_of_threads(launch):
    source = """
        class Attends(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.TransformerEncoderLayer(64, 2, 512, 0.0, "gelu", batch_first=True)
                self.rnn, self.probe = nn.GRU(64, 32, batch_first=True), Probe()
            def forward(self, x):
                return self.probe(self.rnn(self.layer(x))[0])
        class Drops(nn.Linear):
            def forward(self, x):
                weight = nn.functional.dropout(self.weight)
                return nn.functional.dropout(super().forward(x)) != 0, x @ weight.T
        def run():
            torch.manual_seed(0)
            numbers = train(convnet(), lambda: torch.randn(7, 3, 8, 8)), size()
            return *numbers, train(Attends(), lambda: torch.randn(6, 32, 64)), size()
        split = run()
        with torch.autograd.set_detect_anomaly(True):
            report("runs", [split, run()])
        model, masks = Drops(64, 128), []
        for _ in range(3):
            torch.manual_seed(1)
            mask, products = model(torch.ones(4, 64))
            masks.append(mask.tolist())
        report("dropout", [masks[1] == masks[2], len(mask.unique(dim=0)), bool(products.std(0).max() < 1e-5)])
        report("threads", torch.get_num_threads())
    """
    run = launch("--fast", "--threads", 4, "--split", 2, "--spin", 0, "job.py", script=script(source)).succeeds()
    split, whole = run.value("runs")
    assert (split[1] in (3, 4), split[3], whole[1], whole[3]) == (True, 3, 7, 6), run.err
    assert split[0] + split[2] == pytest.approx(whole[0] + whole[2], rel=1e-3, abs=1e-4)
    # Masks repeat with the seed and differ between shards, but all shards drop the same weights.
    assert (run.value("dropout"), run.value("threads")) == ([True, 4, True], 4)


def test_signals_forks_and_placement(launch, tmp_path):
    source = """
        import threading
        flags = {"stop": False}
        class Preempted(Exception):
            pass
        def preempt(number, frame):
            raise Preempted
        signal.signal(signal.SIGUSR1, lambda *_: flags.update(stop=True))
        signal.signal(signal.SIGUSR2, preempt)
        class Waits(nn.Linear):
            def forward(self, x):
                if len(x) < 4:
                    open(f"cpus{mask()}", "w").close()
                    if os.environ.get("WAIT"):
                        open("inside" + os.environ["WAIT"], "w").close()
                        wait_for("go" + os.environ["WAIT"])
                return super().forward(x) * (len(flags) + 1)
        model, batch, seen = Waits(3, 3), lambda: torch.randn(4, 3), []
        train(model, batch)
        seen.append(threading.active_count())
        loss = model(batch()).sum()
        if not os.fork():
            torch.set_num_threads(1)
            loss.backward()
            train(model, batch)
            os._exit(7)
        seen.append(os.waitstatus_to_exitcode(os.wait()[1]))
        os.environ["WAIT"] = "1"
        model(batch())
        seen.append(flags["stop"])
        train(model, batch)
        os.environ["WAIT"] = "2"
        try:
            model(batch())
        except Preempted:
            os.environ["WAIT"] = ""
            train(model, batch)
        report("seen", seen)
        os.environ["WAIT"] = "3"
        model(batch())
    """
    run = launch("--split", 2, "--spin", 0, "job.py", script=script(source))
    for number, sent in enumerate((signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT), 1):
        wait_until(lambda number=number: (tmp_path / f"inside{number}").exists() or run.process.poll() is not None)
        wait_until(lambda: all(psutil.Process(run.process.pid).status() != "running" for _ in range(50)))
        run.process.send_signal(sent)
        run.touch("go1")
    assert (run.status, run.value("seen")) == (130, [1, 7, True]), run.err
    assert run.err.rstrip().endswith("KeyboardInterrupt")
    assert run.leaves_nothing()
    shards = launch("plan", "--split", 2, "--json").json()["ranks"][0]["shards"]
    assert {path.name for path in tmp_path.glob("cpus*")} == {f"cpus{shard['cpus']}" for shard in shards}


def test_timing_keeps_the_faster_way_and_a_seed_repeats_it(launch, tmp_path):
    """Sleeping stands in for work, so that load does not decide."""
    source = """
        class Timed(nn.Linear):
            def forward(self, x):
                os.environ["SIZE"] = str(len(x))
                if os.environ["SLOW"] == str(len(x)):
                    time.sleep(0.2)
                return super().forward(x)
        found = []
        for seed, slow in (0, 8), (1, 4), (1, 8):
            torch.manual_seed(seed)
            os.environ["SLOW"] = str(slow)
            found.append([train(Timed(64, 64), lambda: torch.randn(8, 64), 19), size()])
        report("found", found)
    """
    run = launch(
        "--split", "--threads", 2, "--spin", 0, "job.py", script=script(source), env={"XDG_CACHE_HOME": str(tmp_path)}
    ).succeeds()
    faster, slower, repeated = run.value("found")
    assert (faster[1], slower[1], repeated) == (4, 8, slower)
    assert [line.partition("Timed ")[2][:62] for line in run.err.splitlines() if "--split:" in line] == [
        "is split, because that was faster",
        "runs whole, because split steps were no faster",
        "runs whole, because split steps were no faster in an earlier r",
    ]
