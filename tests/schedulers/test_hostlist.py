import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpulaunch.cluster.layout import read_hostfile
from cpulaunch.errors import UserError
from cpulaunch.schedulers.hosts import expand, same_host
from cpulaunch.settings.option import split_endpoint


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("n1", ["n1"]),
        ("n[08-10,7],gpu1", ["n08", "n09", "n10", "n7", "gpu1"]),
        ("n[9-10]", ["n9", "n10"]),
        ("r[1-2]n[1-2].ib", ["r1n1.ib", "r1n2.ib", "r2n1.ib", "r2n2.ib"]),
        (" a, b c\n", ["a", "b", "c"]),
    ],
)
def test_lists_expand_in_order(text, hosts):
    assert expand(text, "LIST") == hosts


@pytest.mark.parametrize(
    "text",
    ["", "n[1-3", "n1]", "n[]", "n[3-1]", "n[a-c]", "n[[1]]", "n[1,,2]", "-oProxyCommand=x", "a;b", "$(x)"],
)
def test_malformed_lists_name_their_source(text):
    with pytest.raises(UserError, match=r"^LIST: "):
        expand(text, "LIST")


@pytest.mark.parametrize(
    "text",
    ["n[1-999999999]", "a[1-9999]b[1-9999]c[1-9999]", "a[1-60000],b[1-60000]", "n" + "[1-99999]" * 100_000],
    ids=range(4),
)
def test_huge_lists_are_refused_before_they_are_built(text):
    with pytest.raises(UserError, match="more than 100,000 hosts"):
        expand(text, "LIST")


@pytest.mark.parametrize("text", ["n" + "[1]" * 1_000_000, "n," * 3_000_000, "[" * 4_000_000], ids=range(3))
def test_endless_text_is_refused_in_one_short_line(text):
    with pytest.raises(UserError, match=r"^LIST: .{,200}$"):
        expand(text, "LIST")


def test_a_list_at_the_limit_is_read():
    assert len(expand("a[1-50000],r[1-50]n[1-1000]", "LIST")) == 100_000


@given(st.lists(st.tuples(st.integers(0, 990), st.integers(0, 9)), min_size=1), st.integers(0, 4))
def test_ranges_keep_their_padding(spans, width):
    text = ",".join(f"{first:0{width}}-{first + more:0{width}}" for first, more in spans)
    hosts = [f"n{number:0{width}}" for first, more in spans for number in range(first, first + more + 1)]
    assert expand(f"n[{text}]", "LIST") == hosts


@given(st.text("n01-,[] ;é\n", max_size=14))
def test_any_text_gives_safe_names_or_one_line(text):
    try:
        hosts = expand(text, "LIST")
    except UserError as error:
        assert "\n" not in str(error)
    else:
        assert hosts and all(set(host) <= set("n01-") and host[0] != "-" for host in hosts)


def test_short_and_qualified_names_match():
    assert same_host("N1", "me@n1.cluster")
    assert not any(same_host(*pair) for pair in [("n1", "n10"), ("n1.a", "n1.b"), ("10.0.0.1", "10.0.0.2")])


@pytest.mark.parametrize(
    "content",
    [
        b"a slots=2\nb\n",
        b"\xef\xbb\xbfa slots=2\r\n\r\nb\r\n",
        b"# ours\n  a\tSLOTS = 2 max_slots=8  # big\nb",
        b"a:2\nb\nb\nB\n",
        b"a slots=1\nb\na slots=1\n",
        "a slots=2\r\nb\r\n".encode("utf-16"),
    ],
)
def test_host_files_read_alike_in_every_spelling(tmp_path, content):
    (tmp_path / "hosts").write_bytes(content)
    assert list(read_hostfile(str(tmp_path / "hosts")).items()) == [("a", 2), ("b", None)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("# nothing\n\n", "names no host"),
        ("a\nb slots=two\n", "line 2, slots: 'two'"),
        ("a slots=0\n", "line 1, slots: '0'"),
        ("a slots=5000\n", "more than 4096 slots"),
        ("n[1-60000]\n" * 3, "more than 100,000 hosts"),
        pytest.param("a\n" * 2_000_001, "over 2,000,000 lines", id="long"),
        pytest.param("".join(f"#{line}\n" for line in range(100_001)), "over 100,000 different", id="varied"),
        pytest.param("".join(f"n{n}{',' * 10**6}\n" for n in range(9)), "over 8 MiB in different", id="wide"),
        ("a b\n", "line 1: 'b' is not understood"),
        ("a\n-oProxyCommand\n", "line 2: '-oProxyCommand' is not a host name"),
    ],
)
def test_bad_host_files_name_the_line(tmp_path, content, cause):
    (tmp_path / "hosts").write_text(content)
    with pytest.raises(UserError, match=cause):
        read_hostfile(str(tmp_path / "hosts"))


def test_endpoints():
    texts = ["n1", "n1:29400", "[fd00::1]:5", "fd00::1"]
    assert list(map(split_endpoint, texts)) == [
        ("n1", None),
        ("n1", 29400),
        ("fd00::1", 5),
        ("fd00::1", None),
    ]
    with pytest.raises(ValueError, match="whole number"):
        split_endpoint("n1:http")
