"""The library's build, its prototypes, and the gates before the kernels."""

import ctypes
import multiprocessing
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from cpulaunch import build_kernels
from cpulaunch._hook.core import library
from cpulaunch._hook.fast import native, operators, streams
from cpulaunch.native import build
from tests.hook.fast import support
from tests.hook.fast.support import LIBRARIES, installed, threads


def test_a_library_needs_no_other_so_that_it_suits_any_node():
    assert "NEEDED" not in subprocess.check_output(["readelf", "-d", LIBRARIES[0]], text=True)


def test_a_call_is_held_against_its_prototype():
    x = torch.ones(4)
    with pytest.raises(TypeError, match="gelu takes 4 arguments, not 5"):
        native.gelu(0, x, x, 4, 1)
    with pytest.raises(ctypes.ArgumentError, match="float64 was passed for a float"):
        native.gelu(0, x.double(), x, 4)
    with pytest.raises(TypeError, match="has the fields"):
        native.Heads(rows=1)


def test_scratch_memory_that_cannot_be_had_is_an_error_like_torchs():
    sizes = {"batch": 1, "heads": 1, "key_heads": 1, "queries": 1, "keys": 1 << 50}
    if "asan" not in LIBRARIES[0]:  # which ends the process instead
        with pytest.raises(RuntimeError, match="can't allocate memory"):
            native.attention(native.Attention(**sizes))


def test_a_library_of_other_sources_is_refused(monkeypatch):
    monkeypatch.setattr(native, "_sources", {"new.c": ""})
    with pytest.raises(OSError, match=r"older than its sources.*build_kernels"):
        native.load()


def test_gcc_7_is_passed_over(tmp_path, monkeypatch):
    (tmp_path / "gcc").write_text("#!/bin/sh\necho '#define __GNUC__ 7'")
    (tmp_path / "gcc").chmod(0o755)
    real = shutil.which("gcc")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(SystemExit, match=f"{library.FOLDER}: there is no gcc 8 or newer"):
        build_kernels.main()
    (tmp_path / "gcc-12").symlink_to(real)
    assert build.find_compiler() == ["gcc-12"]


def frames_during(call):
    frames = []
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(None)
    return frames[1:]


def test_a_call_that_is_left_to_torch_runs_no_python():
    small, large, double = torch.ones(9, 9), torch.ones(300, 300), torch.ones(300, 300).double()
    with installed("gelu", "dropout", "transposes"):
        assert (
            frames_during(lambda: (F.gelu(small), F.gelu(double), torch.dropout(small, 0.5, True), large.clone())) == []
        )
        assert "_gelu" in frames_during(lambda: F.gelu(large))


def test_without_gates_the_kernels_still_run(monkeypatch):
    monkeypatch.setattr(operators, "gated", False)
    support.assert_like_torch("gelu", lambda x: (F.gelu(x), F.gelu(x[0])), torch.randn(300, 300))


def test_a_fault_in_our_python_costs_one_line(monkeypatch, capfd):
    x = torch.randn(300, 300)
    expected = F.gelu(x)
    monkeypatch.setattr(operators.notices, "_told", set())
    with installed("gelu"):
        monkeypatch.setattr(native, "gelu", None, raising=False)
        assert torch.equal(F.gelu(x), expected) and torch.equal(F.gelu(x), expected)
        monkeypatch.undo()
    assert capfd.readouterr().err.count("leaves some calls of aten::gelu to torch (TypeError") == 1


def test_threads_at_once_and_a_forked_worker_get_the_same_numbers():
    layer, x = torch.nn.GRU(64, 64), torch.randn(32, 32, 64)

    def step(_=None):
        with streams.seeded_by(lambda: 7):
            hidden = F.gelu(F.dropout(layer(x)[0]))
            out = F.scaled_dot_product_attention(hidden, hidden, hidden, dropout_p=0.1)
        return torch.autograd.grad(out.square().sum(), layer.weight_hh_l0)[0].numpy()

    def work():
        torch.set_num_threads(1)  # as a DataLoader's worker does
        support.assert_close(torch.from_numpy(step()), expected)

    with installed("rnn", "dropout", "gelu", "attention") as calls:
        expected = torch.from_numpy(step())
        with threads(2), ThreadPoolExecutor(2) as pool:
            for got in [*pool.map(step, range(4)), step()]:
                support.assert_close(torch.from_numpy(got), expected)
            # While the pool's threads live: one that is ending holds a lock of MKL's, which a child would never get.
            worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
            worker.start()
            worker.join()
    assert worker.exitcode == 0 and set(calls) > {"rnn", "dropout", "gelu", "attention"}
