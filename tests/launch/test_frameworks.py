"""Real DDP runs: each framework forms one world, and ranks that do not are stopped."""

import os
import sys

import pytest

# Each framework trains one step on 8 samples, split over two ranks, and reports its weights.
COMMON = """
    import torch
    from torch import nn
    torch.manual_seed(0)
    x, y, net = torch.randn(8, 3), torch.randn(8, 1), nn.Linear(3, 1, bias=False)
    data = [{"x": a, "labels": b} for a, b in zip(x, y)]
    alone = net.weight - 0.1 * torch.autograd.grad(nn.functional.mse_loss(net(x), y), net.weight)[0]
    optimizer = torch.optim.SGD(net.parameters(), 0.1)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net
        def forward(self, x, labels):
            return {"loss": nn.functional.mse_loss(self.net(x), labels)}
"""
TRAINING = {
    "torch": """
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(Model())
    for batch in torch.utils.data.DataLoader(data, 4, sampler=torch.utils.data.DistributedSampler(data)):
        model(**batch)["loss"].backward()
        optimizer.step()
    """,
    "accelerate": """
    from accelerate import Accelerator
    accelerator = Accelerator()
    model, optimizer, loader = accelerator.prepare(Model(), optimizer, torch.utils.data.DataLoader(data, 4))
    for batch in loader:
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
    """,
    "transformers": """
    from transformers import Trainer, TrainingArguments
    arguments = TrainingArguments(
        "out", per_device_train_batch_size=4, max_steps=1, max_grad_norm=1e9, save_strategy="no", report_to=[]
    )
    Trainer(Model(), arguments, train_dataset=data, optimizers=(optimizer, None)).train()
    """,
    "lightning": """
    import lightning
    class Module(Model, lightning.LightningModule):
        def training_step(self, batch): return self(**batch)["loss"]
        def configure_optimizers(self): return optimizer
    trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=1, barebones=True)
    trainer.fit(Module(), torch.utils.data.DataLoader(data, 4))
    """,
}
REPORT = """
    report(f"weights{RANK}", [net.weight[0].tolist(), alone[0].tolist()])
    torch.distributed.barrier()
    os._exit(0)
"""
STEP = """
    import torch
    {join}
    weight = torch.zeros(1, requires_grad=True)
    for batch in torch.utils.data.DataLoader(torch.arange(4.0), 4):
        torch.optim.SGD([weight], 0.1).step()
    report(f"checkpoint{{RANK}}")
"""


@pytest.mark.parametrize("framework", TRAINING)
def test_two_ranks_end_with_the_weights_of_one_process_on_the_joined_batch(launch, framework):
    run = launch("--ddp", 2, "job.py", script=COMMON + TRAINING[framework] + REPORT).succeeds()
    for rank in range(2):
        trained, alone = run.value(f"weights{rank}")
        assert trained == pytest.approx(alone, abs=1e-6)
    assert "same first batch" not in run.err


def test_ranks_that_train_alone_are_stopped_before_they_save(launch, tmp_path):
    run = launch("--ddp", 2, "--max-restarts", 2, "job.py", script=STEP.format(join=""))
    assert run.status == 78
    assert "init_process_group" in run.err
    assert "restarting" not in run.err
    assert not list(tmp_path.glob("checkpoint*"))
    assert launch("--ddp", 2, "--allow-solo-ranks", "job.py").succeeds().value("checkpoint1")


def test_the_same_first_batch_is_warned_of_once_even_where_the_hostname_does_not_resolve(launch):
    script = STEP.format(join="torch.distributed.init_process_group('gloo')")
    script += "    torch.distributed.barrier(); torch.distributed.destroy_process_group()"
    renamed = "import os, socket, sys; socket.sethostname('nowhere.invalid'); os.execv(sys.argv[1], sys.argv[1:])"
    can_rename = os.geteuid() == 0 and launch("--uts", "true", command=["unshare"]).status == 0
    prefix = ["unshare", "--uts", sys.executable, "-c", renamed] if can_rename else []
    run = launch("--ddp", 2, "job.py", script=script, prefix=prefix).succeeds()
    assert run.err.count("all ranks read the same first batch") == 1
