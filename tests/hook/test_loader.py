from pathlib import Path

import torch

ALL = list(range(12))


def load(launch, *flags, start_method="fork"):
    done = launch(*flags, Path(__file__).with_name("loaders.py"), start_method)
    seen = done.json()
    # Whatever the flags, the samples are the script's.
    for name in "first", "second", "own", "initialised", "daemon", "file", "connected":
        assert seen[name]["value"] == ALL, name
    assert seen["changed"]["value"] == [100 + value for value in ALL]
    assert seen["pairs"] == [[value, value] for value in range(100, 112, 2)]
    assert seen["stream"] == [0, 1, 2, 3]
    plain = torch.utils.data.DataLoader(ALL, 12, shuffle=True, generator=torch.Generator().manual_seed(0))
    assert seen["orders"] == [batch.tolist() for _ in range(2) for batch in plain]
    return seen, done.err


def test_workers_prefetch_and_persistence(launch):
    flags = "--workers", "3", "--prefetch", "5", "--persistent-workers"
    seen, said = load(launch, *flags, start_method="spawn")
    assert set(seen["first"]["workers"]) == set(seen["own"]["workers"]) == {3}
    assert (set(seen["file"]["workers"]), set(seen["connected"]["workers"])) == ({3}, {0})
    assert "--workers is refused for Connected: it holds an open connection" in said
    assert seen["prefetch"] == 5
    assert seen["second"]["pid"] == seen["first"]["pid"]
    assert set(seen["changed"]["pid"]).isdisjoint(seen["first"]["pid"])
    assert not seen["stream_is_persistent"]
    assert "--workers is refused for Stream" in said
    assert "--persistent-workers is refused for Stream" in said
    assert "Warning" not in said


def test_no_workers(launch):
    seen, said = load(launch, "--workers", "0")
    assert set(seen["own"]["workers"]) == {0}
    assert set(seen["initialised"]["workers"]) == {1}
    assert "worker_init_fn" in said
