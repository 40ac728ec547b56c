import multiprocessing
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from cpulaunch import build_kernels
from cpulaunch._hook.fast import build, native, streams
from tests.hook.fast import support
from tests.hook.fast.support import installed, threads

SOURCE = """
#include <omp.h>
#include <stdint.h>
void fill(float *out, int64_t whole, double part, const int64_t *list, const float *none) {
    out[0] = whole + part + list[1] + !none;
#pragma omp parallel
    out[1] = omp_get_num_threads();
}
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    (tmp_path / "probe.c").write_text(SOURCE)
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    monkeypatch.setattr(native, "_libraries", {})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    return tmp_path / "a cache" / "cpulaunch" / "kernels"


def filled(library):
    out = torch.zeros(2)
    library.fill(out, 100, 0.5, (0, 10), None)
    return out.tolist()


def test_c_gets_its_arguments_and_torchs_threads(cache):
    library = native.load("probe")
    with threads(3), ThreadPoolExecutor(1) as pool:
        assert filled(library) == pool.submit(filled, library).result() == [111.5, 3]
    [built] = cache.glob("*/*")
    assert "NEEDED" not in subprocess.run(["readelf", "-d", built], capture_output=True, text=True, check=True).stdout


def test_many_ranks_that_build_at_once_leave_one_library(cache, tmp_path):
    code = f"""from cpulaunch._hook.fast import build
build.SOURCES = build.Path({str(tmp_path)!r})
print(build.library("probe", "DEFAULT", build.cache_folder()))"""
    ranks = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) for _ in range(6)]
    [path] = {rank.communicate()[0].strip() for rank in ranks}
    assert filled(native.Library(path))[0] == 111.5
    assert list(map(str, cache.glob("*/*"))) == [path] and len(os.listdir(cache)) == 1


def test_a_node_without_a_compiler_uses_what_another_has_built(cache, monkeypatch, tmp_path, capsys):
    build_kernels.main()
    assert str(cache) in capsys.readouterr().out
    monkeypatch.setenv("PATH", "")
    assert filled(native.load("probe"))[0] == 111.5
    (tmp_path / "new.h").write_text("/* as after an upgrade */")
    with pytest.raises(SystemExit, match="no gcc on PATH"):
        build_kernels.main()


def test_a_cache_that_cannot_be_written_or_read_only_costs_time(cache, monkeypatch, tmp_path):
    build.library("probe", torch.backends.cpu.get_cpu_capability(), cache).write_text("damaged")
    assert filled(native.load("probe"))[0] == 111.5
    native._libraries.clear()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "probe.c"))
    assert filled(native.load("probe"))[0] == 111.5


@pytest.mark.parametrize(("path", "cause"), [("", "no gcc on PATH"), (os.environ["PATH"], "gcc failed: .*too old")])
def test_without_its_c_an_operator_is_torchs_and_one_line_says_so(cache, monkeypatch, capfd, tmp_path, path, cause):
    (tmp_path / "gelu.c").write_text("#error too old")
    monkeypatch.setenv("PATH", path)
    monkeypatch.setattr(native.notices, "_told", set())
    x = torch.randn(70_000)
    expected = F.gelu(x)
    with installed("gelu"):
        assert torch.equal(F.gelu(x), expected) and torch.equal(F.gelu(x), expected)
    assert re.fullmatch(f"cpulaunch: --fast goes on without its C code.*{cause}.*\n", capfd.readouterr().err)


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

    with installed("rnn", "dropout", "gelu", "attention") as loaded:
        expected = torch.from_numpy(step())
        with threads(2), ThreadPoolExecutor(2) as pool:
            for got in [*pool.map(step, range(4)), step()]:
                support.assert_close(torch.from_numpy(got), expected)
        worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
        worker.start()
        worker.join()
    assert worker.exitcode == 0 and set(loaded) == {"rnn", "dropout", "gelu", "attention"}


def threefry(counter, key, rounds):
    turns = [(10, 26), (11, 21), (13, 27), (23, 5), (6, 20), (17, 11), (25, 10), (18, 20)]
    key = [*key, 0x1BD11BDA ^ key[0] ^ key[1] ^ key[2] ^ key[3]]
    x = [(word + part) % 2**32 for word, part in zip(counter, key)]
    for done in range(1, rounds + 1):
        for a, b, bits in zip((0, 2), (1, 3) if done % 2 else (3, 1), turns[(done - 1) % 8]):
            x[a] = (x[a] + x[b]) % 2**32
            x[b] = (x[b] << bits | x[b] >> 32 - bits) % 2**32 ^ x[a]
        if done % 4 == 0:
            x = [(x[i] + key[(done // 4 + i) % 5] + (i == 3) * done // 4) % 2**32 for i in range(4)]
    return x


def test_the_generator_is_threefry():
    assert threefry([0] * 4, [0] * 4, 13) == [0x531C7E4F, 0x39491EE5, 0x2C855A92, 0x3D6ABF9A]  # Random123's own answer
    with installed("dropout"), streams.seeded_by(lambda: 5 << 32 | 7):
        kept = F.dropout(torch.ones(3, 8, 16)) != 0
    for lane in range(16):
        words = threefry([lane, 0, 2, 0], [7, 5, 0, 0], 12)
        assert kept[2, :, lane].tolist() == [not word >> bit & 1 for bit in (31, 15) for word in words]
