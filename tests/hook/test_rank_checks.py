"""Which ranks count as training alone, and what becomes of scripts written for GPUs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SETUP = """
from cpulaunch._hook.core import patching
from cpulaunch._hook.ranks import rank_checks, without_gpu
rank_checks._BatchCheck(), rank_checks._SoloCheck(), rank_checks._ExchangeCheck(), without_gpu.install()
net, x = nn.Linear(4, 4), torch.ones(2, 4)
group = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
"""
ALONE = {
    "through_data": """
        for _ in range(3):
            net(x).sum().backward()
            for p in net.parameters():
                p.data.add_(p.grad, alpha=-0.01)
    """,
    "accumulated": """
        for step in range(1, 300):
            (gradient,) = torch.autograd.grad(net(x).sum(), net.weight)
            if step % 50 == 0:
                with torch.no_grad():
                    net.weight -= gradient
    """,
    "plain_tensors": """
        del net
        w = torch.zeros(4, requires_grad=True)
        for _ in range(3):
            (x @ w - 1).square().sum().backward()
            w.data -= w.grad
    """,
    "one_update_then_a_save": """
        net(x).sum().backward()
        net.bias.data -= net.bias.grad
        torch.save(net.state_dict(), "never.pt")
    """,
    "lightning": """
        import lightning
        class Module(lightning.LightningModule):
            def training_step(self, batch): return net(x).sum()
            def configure_optimizers(self): return torch.optim.SGD(net.parameters(), 0.1)
        lightning.Trainer(max_epochs=1, barebones=True).fit(Module(), [x])
    """,
}
NOT_ALONE = {
    "saliency": """
        for step in range(1100):
            net(torch.rand(4, requires_grad=True)).sum().backward()
            if step % 3 == 0:
                net.load_state_dict(nn.Linear(4, 4).state_dict())
        torch.save(x, "maps.pt")
        assert "torch.autograd:backward" not in patching.applied()
    """,
    "adversarial_inputs": """
        net.requires_grad_(False)
        noise = torch.zeros(4, requires_grad=True)
        for _ in range(9):
            net(x + noise).sum().backward()
            noise.data += noise.grad.sign()
    """,
    "inference": """
        digests, digest = [], rank_checks._digest
        rank_checks._digest = lambda batch: digests.append(batch) or digest(batch)
        for batch in torch.utils.data.DataLoader(torch.rand(1100, 4)):
            pass
        assert len(digests) == 1
        assert not any("__next__" in target for target in patching.applied())
    """,
    "averages_by_hand": """
        dist.init_process_group("gloo", **group)
        for _ in range(12):
            dist.all_reduce(x)
            torch.optim.SGD(net.parameters(), 0.1).step()
    """,
    "left_its_group": """
        dist.init_process_group("gloo", **group)
        dist.destroy_process_group()
        torch.optim.SGD(net.parameters(), 0.1).step()
    """,
}
ON_GLOO = {
    "by_position": "dist.init_process_group('nccl', **group); assert dist.get_backend() == 'gloo'",
    "by_name": """
        dist.init_process_group(backend="cpu:gloo,cuda:NCCL", **group)
        dist.all_reduce(x, group=dist.new_group([0], backend=dist.Backend.NCCL))
    """,
}
NEEDS_GPU = {
    "set_device": ("torch.cuda.set_device(0)", "torch.cuda.set_device only"),
    "moved": ("net.cuda()", "take the device from"),
    "created": ("torch.ones(1, device='cuda:0')", "take the device from"),
    "device_ids": (
        "dist.init_process_group('nccl', **group); nn.parallel.DistributedDataParallel(net, [0])",
        "no device_ids",
    ),
    "counted": ("device = 1 % torch.cuda.device_count()", "take the device from"),
    "asserted": ("assert torch.cuda.is_available()", "take the device from"),
    "accelerator": ("dist.get_default_backend_for_device(torch.accelerator.current_accelerator())", "take the"),
    "by_index": ("net.to(0)", "take the device from"),
    "device_id": ("dist.init_process_group('nccl', device_id=torch.device('cuda', 0), **group)", "no device_id"),
}
OTHERS = {
    "own_fallback": """
        try:
            dist.init_process_group("nccl", **group)
            device = "cuda"
        except (RuntimeError, ValueError):
            dist.init_process_group("gloo", **group)
            device = "cpu"
        net.to(device)
    """,
    "unrelated_error": "open('runs/cuda/config')",
    "unrelated_error_beside_a_device": "net(torch.ones(3).to('cuda' if torch.cuda.is_available() else 'cpu'))",
    "ddp_only_on_a_gpu": """
        dist.init_process_group("nccl", **group)
        for _ in range(20):
            torch.optim.SGD(net.parameters(), 0.1).step()
    """,
}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """Each case's status and stderr."""
    folder = tmp_path_factory.mktemp("ranks")
    cases = {**ALONE, **NOT_ALONE, **ON_GLOO, **OTHERS, **{name: code for name, (code, _) in NEEDS_GPU.items()}}
    (folder / "cases.json").write_text(json.dumps({f"case_{name}": code for name, code in cases.items()}))
    world = {"RANK": "0", "WORLD_SIZE": "6", "LOCAL_WORLD_SIZE": "3", "OMP_NUM_THREADS": "1"}
    env = {**os.environ, **world, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, Path(__file__).with_name("forked.py"), "cases.json", SETUP]
    statuses = json.loads(subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True).stdout)
    assert not (folder / "never.pt").exists()
    return {name: (statuses[f"case_{name}"], (folder / f"case_{name}.err").read_text()) for name in cases}


def test_ranks_that_update_weights_alone_are_stopped_with_advice_for_their_framework(ran):
    for name in ALONE:
        status, err = ran[name]
        assert status == 78, (name, err)
        assert ("devices=3, num_nodes=2" if name == "lightning" else "init_process_group('gloo')") in err
        assert "use --split" in err


def test_ranks_that_join_a_group_and_never_use_it_get_a_warning(ran):
    status, err = ran["ddp_only_on_a_gpu"]
    assert (status, err.count("without exchanging anything")) == (0, 1), err


def test_inference_runs_on_and_stops_being_checked(ran):
    assert {name: ran[name] for name in NOT_ALONE if ran[name][0] or "cpulaunch:" in ran[name][1]} == {}


def test_gloo_takes_the_place_of_nccl_unless_the_script_has_a_fallback(ran):
    for name in (*ON_GLOO, "own_fallback"):
        status, err = ran[name]
        assert (status, err.count("using gloo")) == (0, name in ON_GLOO), (name, err)


def test_an_error_that_needs_a_gpu_ends_with_its_line_and_fix(ran):
    for name, (_, fix) in NEEDS_GPU.items():
        status, err = ran[name]
        assert status == 1, (name, err)
        assert f"cpulaunch: case_{name}.py:1 needs a GPU" in err.splitlines()[-1], err
        assert fix in err.splitlines()[-1]
    assert "cpulaunch:" not in ran["unrelated_error"][1] + ran["unrelated_error_beside_a_device"][1]


def test_a_parameter_server_over_rpc_is_not_alone_and_nccl_becomes_gloo_in_real_ranks(launch):
    script = """
        import torch, torch.distributed.rpc as rpc
        weight = torch.nn.Parameter(torch.zeros(1))
        def push():
            weight.sum().backward()
            weight.data -= weight.grad
            return weight.item()
        rpc.init_rpc(f"n{RANK}", rank=RANK, world_size=2)
        if RANK:
            report("weights", [rpc.rpc_sync("n0", push) for _ in range(3)])
        rpc.shutdown()
        torch.distributed.init_process_group("nccl")
        report(f"world{RANK}", torch.distributed.get_world_size())
        torch.distributed.barrier()
        torch.cuda.set_device(RANK)
    """
    run = launch("--ddp", 2, "job.py", script=script, env={"TP_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""})
    assert (run.status, run.value("weights"), run.value("world1")) == (1, [-1, -3, -6], 2)
    assert "needs a GPU, and there is none" in run.err
    assert [line[:3] for line in run.err.splitlines() if line.startswith("[") and "using gloo" in line] == ["[0]"]
