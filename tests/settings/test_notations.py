"""CPU lists, OpenMP places, settings and the files that users type."""

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpulaunch import cpulist
from cpulaunch.cli.invocation import parse
from cpulaunch.errors import UserError
from cpulaunch.files import read_text
from cpulaunch.launch import exports
from cpulaunch.planner.places import read_places, write_places
from cpulaunch.settings import OPTIONS, Settings, from_variables

ids = st.frozensets(st.integers(0, 5000), max_size=40)


@given(ids)
def test_lists_and_masks_round_trip(cpus):
    assert cpulist.parse(cpulist.render(cpus)) == cpus
    assert cpulist.parse(cpulist.readable(cpus)) == cpus
    assert cpulist.parse_mask(f"{sum(1 << cpu for cpu in cpus):x}") == cpus


@pytest.mark.parametrize(
    ("text", "expected"), [(" 0 - 2 , 8,\r\n", (0, 1, 2, 8)), ("6 4 0-2:2", (6, 4, 0, 2)), ("1,1", (1,))]
)
def test_lists_as_people_type_them(text, expected):
    assert cpulist.parse_ordered(text) == expected


@pytest.mark.parametrize("text", ["3-1", "a", "1-", "-1", "0-99999999999", "1:2", "0-4:0", "٣", "0-65535," * 999])
def test_bad_lists_are_refused(text):
    with pytest.raises(ValueError, match=";"):
        cpulist.parse(text)


@pytest.mark.parametrize(
    ("name", "value", "places"),
    [
        ("OMP_PLACES", "{0,1},{2}", [(0, 1), (2,)]),
        ("OMP_PLACES", "{0:2}:3:4", [(0, 1), (4, 5), (8, 9)]),
        ("OMP_PLACES", "cores(4)", None),
        ("GOMP_CPU_AFFINITY", "3 0-4:2", [(3,), (0,), (2,), (4,)]),
        ("KMP_AFFINITY", "granularity=fine, proclist=[0-1,{4,5}], explicit", [(0,), (1,), (4, 5)]),
        ("KMP_AFFINITY", "granularity=fine,compact,1,0", None),
    ],
)
def test_places_are_read(name, value, places):
    assert read_places(name, value) == places


@given(st.lists(ids.filter(len).map(lambda cpus: tuple(sorted(cpus))), min_size=1, max_size=8))
def test_places_round_trip(places):
    for name in ("OMP_PLACES", "KMP_AFFINITY"):
        assert read_places(name, write_places(name, places)) == places


@given(st.sampled_from(sorted(OPTIONS)), st.text("0123456789,-:.{}=[] amsx\n", max_size=12))
def test_any_value_is_refused_in_one_line_or_survives_as_flags(name, text):
    try:
        settings = Settings(**{name: OPTIONS[name].read(text)})
    except UserError as error:
        assert "\n" not in str(error)
    else:
        assert dataclasses.replace(Settings(), **parse(settings.flags(), {})[0].given) == settings


@pytest.mark.parametrize(
    ("line", "given", "words"),
    [
        ("--ddp train.py 2", {"ddp": "socket"}, "train.py 2"),
        ("--ddp 2 train.py --ddp 3", {"ddp": 2}, "train.py --ddp 3"),
        ("--ddp NUMA -m pkg.train -q", {"ddp": "numa"}, "-m pkg.train -q"),
        ("--smt --loader_cores=2 t.py", {"smt": True, "loader_cores": 2}, "t.py"),
        ("--smt off --no-numactl -- -t.py", {"smt": False, "numactl": False}, "-t.py"),
        ("--env A=1 --env B==2 -mpkg", {"env": (("A", "1"), ("B", "=2"))}, "-m pkg"),
    ],
)
def test_the_line_splits_at_the_target(line, given, words):
    invocation, _ = parse(line.split(), {})
    assert (invocation.given, invocation.words) == (given, tuple(words.split()))


def test_variables_are_settings():
    found = from_variables({"CPULAUNCH_ALLOCATOR": " JeMalloc\r", "CPULAUNCH_QUIET": "1", "CPULAUNCH_CPUS": ""})
    assert found == {"allocator": "jemalloc", "quiet": True}


def test_our_exports_are_undone_and_later_changes_stay():
    before = {"A": "theirs", "B": "theirs", "C": "theirs"}
    changes = {"A": "ours", "B": "ours", "C": None, "D": "ours"}
    after = {"A": "ours", "B": "changed", "D": "ours", exports.MARK: exports.mark(before, changes)}
    assert exports.without_exports(after) == {**before, "B": "changed"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_files_read_alike(tmp_path, encoding):
    (tmp_path / "file").write_bytes("é\r\nb\r".encode(encoding))
    assert read_text(tmp_path / "file", "file") == "é\nb\n"
