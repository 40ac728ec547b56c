import re
import shlex
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cpulaunch.cli.dropin import FLAGS, arity, translate
from cpulaunch.cli.invocation import parse
from cpulaunch.errors import UserError
from cpulaunch.settings import OPTIONS, Settings


def translated(line, **ours):
    words, foreign = shlex.split(line), []
    while words:
        flag = words.pop(0)
        foreign.append((flag, words.pop(0) if arity(flag) else None))
    return translate(foreign, ours)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--standalone --nproc_per_node 4", {"ddp": 4, "nnodes": (1, 1)}),
        ("--nproc-per-node 2 --nproc-per-node 3", {"ddp": 3}),
        ("--nproc-per-node cpu", {"ddp": "core"}),
        ("--standalone", {"ddp": 1, "nnodes": (1, 1)}),
        ("--nnode 2 --nproc 2", {"nnodes": OPTIONS["nnodes"].read("2"), "ddp": 2}),
        ("--local-ranks-filter 0,2 --shutdown-timeout 5 -t0", {"show_ranks": (0, 2), "grace": 5, "ddp": 1}),
        (
            "--ninstances 2 --ncores_per_instance 4 --rank 1",
            {"instances": 2, "cores_per_rank": 4, "only_rank": 1},
        ),
        ("--ninstances -1 --rank -1 --node-id -1 --log-path '' --cores-list ''", {}),
        ("--core-list '0, 1, 2, 3' --node-id 0", {"cpus": (0, 1, 2, 3), "numa_nodes": (0,)}),
        ("--latency-mode", {"cores_per_rank": 4}),
        ("--throughput-mode", {"instances": "numa"}),
        ("--multi-instance", {"instances": "numa"}),
        ("--multi-instance --ncores-per-instance 2", {"cores_per_rank": 2}),
        ("--enable-jemalloc --disable-iomp", {"allocator": "jemalloc", "omp": "gnu"}),
        ("--disable-numactl --use-logical-core", {"numactl": False, "memory": "none", "smt": True}),
        ("--memory-allocator default --omp-runtime intel", {"allocator": "system", "omp": "intel"}),
        ("--memory-allocator auto --omp-runtime auto --multi-task-manager auto", {}),
        ("--nodes-list 0-1 --nprocs-per-node 0", {"numa_nodes": (0, 1), "ddp": "numa"}),
        ("--distributed", {"ddp": "numa"}),
        ("--auto-ipex --dtype bfloat16", {"ipex": True, "bf16": True}),
    ],
)
def test_flags_become_settings(line, expected):
    assert translated(line) == (expected, [])


def test_they_mix_with_ours():
    assert translated("--standalone", ddp="socket", rdzv_id="x", fast=True)[0] == {
        "ddp": "socket",
        "fast": True,
        "nnodes": (1, 1),
    }
    assert translated("--nproc-per-node 2 --tee 3", ddp=2, log_dir="logs") == (
        {"ddp": 2, "log_dir": "logs"},
        [],
    )


@pytest.mark.parametrize(
    "line",
    [
        "--tee 3",
        "-r 0:1,1:2",
        "--ccl-worker-count 4",
        "--signals-to-handle SIGKILL",
        "--ninstances 2 --latency-mode",
    ],
)
def test_what_is_not_honoured_says_so(line):
    [note] = translated(line)[1]
    assert note.warning
    assert note.text.startswith(line.split()[0] + " has no effect: ")


@pytest.mark.parametrize(
    "line",
    [
        "--nproc-per-node gpu",
        "--nproc-per-node two",
        "--enable-jemalloc --enable-tcmalloc",
        "--latency-mode --throughput-mode",
        "--memory-allocator hoard",
        "--instance-idx 0,1",
        "--core-list 0-99999999",
        "--tee 4",
        "--standalone --nnode 2",
    ],
)
def test_bad_input_names_the_flag_as_typed(line):
    with pytest.raises(UserError, match=line.split()[0]):
        translated(line)


def test_a_conflict_with_ours_names_both():
    with pytest.raises(UserError, match="--nproc-per-node and --ddp"):
        translated("--nproc-per-node 2", ddp=3)


TRAIN_JOB = {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_NPROC_PER_NODE": "8", "PET_MASTER_ADDR": "job-0"}
SECOND_OF_TWO = {"nnodes": (2, 2), "node_rank": 1, "master_addr": "job-0"}
OLD_PYTORCH_JOB = {"KUBERNETES_SERVICE_HOST": "api", "WORLD_SIZE": "2", "RANK": "1", "MASTER_ADDR": "job-0"}
INDEXED_JOB = {"JOB_COMPLETION_INDEX": "1", "PET_NNODES": "2", "PET_MASTER_ADDR": "job-0"}


@pytest.mark.parametrize(
    ("line", "environ", "expected", "said"),
    [
        ("--ddp t.py", TRAIN_JOB, {**SECOND_OF_TWO, "ddp": "socket"}, None),
        ("--nproc 2 --node-rank 0 t.py", TRAIN_JOB, {**SECOND_OF_TWO, "ddp": 2, "node_rank": 0}, None),
        ("t.py", TRAIN_JOB, {**SECOND_OF_TWO, "ddp": 8}, "because of PET_NPROC_PER_NODE, PET_NNODES"),
        ("t.py", {**TRAIN_JOB, "CPULAUNCH_DDP": "3"}, SECOND_OF_TWO, None),
        ("--standalone t.py", TRAIN_JOB, {"nnodes": (1, 1), "ddp": 8}, None),
        ("t.sh", TRAIN_JOB, {}, "left to the program"),
        ("-m torch.distributed.run t.py", TRAIN_JOB, {}, "left to the program"),
        ("t.py", {**TRAIN_JOB, **OLD_PYTORCH_JOB}, {}, "left to the program"),
        ("t.py", {**TRAIN_JOB, "LOCAL_RANK": "0"}, {}, None),
        ("--instances 2 t.py", TRAIN_JOB, {"instances": 2}, None),
        ("--ddp 1 t.py", OLD_PYTORCH_JOB, {**SECOND_OF_TWO, "ddp": 1}, None),
        ("--ddp 2 t.py", {"WORLD_SIZE": "2", "RANK": "0", "MASTER_ADDR": "localhost"}, {"ddp": 2}, None),
        ("--ddp 1 t.py", INDEXED_JOB, {**SECOND_OF_TWO, "ddp": 1}, None),
        ("--ddp 1 t.py", {"JOB_COMPLETION_INDEX": "1"}, {"ddp": 1}, "trains alone"),
        ("t.py", {"PYTHON_EXEC": "py", "PET_DATA": "/scans", "PET_STANDALONE": "0", "PET_ROLE": " "}, {}, None),
        ("--ddp 1 t.py", {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "7"}, {"ddp": 1, "grace": 7}, None),
        (
            "--ddp 1 t.py",
            {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "7", "PET_SHUTDOWN_TIMEOUT": "5"},
            {"ddp": 1, "grace": 5},
            None,
        ),
        ("--ddp 1 t.py", {"PET_REDIRECTS": "3"}, {"ddp": 1}, "PET_REDIRECTS has no effect"),
        ("--ddp 1 t.py", {"TORCHELASTIC_HEALTH_CHECK_PORT": "80"}, {"ddp": 1}, "CHECK_PORT has no effect"),
    ],
)
def test_variables_of_torchrun_and_kubernetes(line, environ, expected, said):
    invocation, _ = parse(line.split(), {}, environ)
    assert invocation.given == expected
    assert [said in note.text for note in invocation.notes] == [True] * bool(said)


@pytest.mark.parametrize(
    ("environ", "cause"),
    [
        ({"PET_NNODES": "two"}, "PET_NNODES: 'two'"),
        ({"PET_NPROC_PER_NODE": "gpu"}, "PET_NPROC_PER_NODE: gpu"),
        ({"PET_STANDALONE": "maybe"}, "PET_STANDALONE: 'maybe'"),
        ({"JOB_COMPLETION_INDEX": "1", "PET_NNODES": "2"}, "set PET_MASTER_ADDR"),
    ],
)
def test_a_bad_variable_is_named(environ, cause):
    with pytest.raises(UserError, match=cause):
        parse(["--nnode=2", "t.py"] if "PET_NNODES" not in environ else ["--ddp=1", "t.py"], {}, environ)


VALUES = st.text(max_size=8) | st.sampled_from(["0", "1", "-1", "auto", "0-3", "default"])


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(st.tuples(st.sampled_from(sorted(FLAGS)), VALUES), max_size=4))
def test_any_flags_give_settings_or_one_line(pairs):
    try:
        values, _ = translate([(flag, value if arity(flag) else None) for flag, value in pairs], {})
    except UserError as error:
        assert "\n" not in str(error)
    else:
        assert Settings(**values).changed().items() <= values.items()


def test_no_foreign_flag_hides_behind_one_of_ours():
    assert not set(FLAGS) & {option.flag for option in OPTIONS.values()}


def test_the_manual_lists_every_flag():
    page = (Path(__file__).parents[2] / "docs" / "dropin.md").read_text()
    assert not set(FLAGS) - set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", page))
