import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpulaunch.errors import UserError
from cpulaunch.sweep.parameters import combinations
from cpulaunch.sweep.runs_file import MAX_RUNS, read_rows
from cpulaunch.sweep.template import Template

NAMES = ("lr", "batch_size")
ROWS = [{"lr": "1e-3", "batch_size": "32"}, {"lr": "0.50", "batch_size": "007"}]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("runs") / "runs.csv"

    def read(content, names=NAMES, **options):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_rows(str(path), names, **options)

    return read


def grid(*params):
    return combinations(params, None, (), False)


def test_a_grid_varies_its_last_parameter_fastest():
    assert [tuple(run.values()) for run in grid("a=1,2", " B = x, y")] == [
        ("1", "x"),
        ("1", "y"),
        ("2", "x"),
        ("2", "y"),
    ]


def test_commas_in_brackets_or_after_a_backslash_belong_to_the_value():
    values = ["[64,64]", '{"a":1,"b":[2,3]}', "(.9,.99)", "a,b", "k=v", r"C:\d"]
    assert [run["x"] for run in grid(r'x=[64,64],{"a":1,"b":[2,3]},(.9,.99),a\,b,k=v,C:\d')] == values


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ([], "nothing to sweep"),
        (["lr=0.1..0.5"], "no range of whole numbers"),
        (["lr=0..9..0"], "no range of whole numbers"),
        (["lr=0..99999999999999999999"], "over 100,000 runs"),
        (["lr"], "not a name with values"),
        (["lr=1,2,"], "empty value"),
        (["lr=[1,2"], "open bracket"),
        (["lr=1", "LR=2"], "given twice"),
        (["{lr}=1"], "cannot be named"),
        ([f"{name}=0,1,2,3,4,5,6,7,8,9" for name in "abcdefghijkl"], "over 100,000 runs"),
    ],
)
def test_bad_grids(params, cause):
    with pytest.raises(UserError, match=cause):
        grid(*params)


@pytest.mark.parametrize(
    "content",
    [
        "lr,batch_size\n1e-3,32\n0.50,007",
        "\ufefflr,batch_size\r\n1e-3,32\r\n0.50,007\r\n,\r\n,\r\n",
        "lr,batch_size\r1e-3,32\r0.50,007\r",
        "sep=;\nLR;Batch Size\n1e-3;32\n0.50;007\n",
        "lr\tbatch-size\r\n1e-3\t32\r\n0.50\t007\r\n".encode("utf-16"),
        "Versuch, März;;\n;;\nlr;batch_size;\n1e-3;32;\n\n0.50;007;\n".encode("cp1252"),
        '"lr" , "batch_size"\n "1e-3" ,\u00a032\n# a comment\n0.50,"007"\n',
        ",lr,batch_size\n0,1e-3,32\n1,0.50,007\n",
        'lr,# notes,batch_size\n1e-3,"two\nlines, and ""quotes""",32\nlr,# notes,batch_size\n0.50,,007\n',
        "#,lr,batch_size\n1,1e-3,32\n2,0.50,007\n",
        '# vary lr, batch_size, "the rest\nlr,batch_size\n1e-3,32\n"# slow, so last",\n0.50,007\n',
        pytest.param("lr,batch_size\n1e-3,32\n0.50,007\n" + ",\n" * (1 << 20), id="a whole sheet"),
        "lr,batch_size,#notes\n1e-3,32\n0.50,007,late\n",
    ],
)
def test_files_read_alike_however_they_were_saved(read, content):
    assert read(content) == ROWS


@pytest.mark.parametrize(
    ("content", "notice"),
    [
        ("lr,batch_size\n1e-3,32\n#0.2,2\n# the baseline, do not change\n0.50,007\n", "line 3 (also line 4)"),
        ("lr,batch_size\n[-],(samples)\n1e-3,32\n0.50,007\n", "line 2: '[-],(samples)' is left out"),
        ("lr,batch_size\nper step,\n1e-3,32\n0.50,007\nTotal,39\n", "line 2 (also line 5)"),
        ("lr,batch_size\n1e-3,32\nSubtotal,32\n0.50,007\nAverage:,19.5\n", "line 3 (also line 5)"),
        (",lr,batch_size\n0,1e-3,32\n1,0.50,007\nTotal,0.501,39\n", "line 4"),
        ("lr,batch_size\n1e-3,32\n0.50,007\nSource: the paper,\n", "line 4"),
    ],
)
def test_comments_units_and_totals_are_left_out_and_named(read, capfd, content, notice):
    assert read(content) == ROWS
    assert notice in capfd.readouterr().err


@pytest.mark.parametrize(
    ("rows", "is_doubtful"),
    [
        (["1,2", "wide,deep", "3,4"], True),
        (["a,1", "b,2", ",3"], True),
        (["a,1", "b,2", "Mean,1.5"], True),
        (["total,1", "layer,1", "total,2"], True),
        (["None,auto", "1,2", "3,4"], False),
        (['"#f00",1', "[64],2", "cosine,3"], False),
        (["mean,1", "sum,2", "mean,3"], False),
    ],
)
def test_a_row_that_may_be_a_run_is_kept(read, capfd, rows, is_doubtful):
    runs = read("\n".join(["lr,batch_size", *rows]))
    assert [",".join(run.values()) for run in runs] == [row.replace('"', "") for row in rows]
    assert ("is unlike the other rows" in capfd.readouterr().err) == is_doubtful


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("0..3", "0 1 2 3"),
        ("2..-1,7", "2 1 0 -1 7"),
        ("08..10", "08 09 10"),
        ("0..10..5", "0 5 10"),
        ("../a,a..b,[0..3]", "../a a..b [0..3]"),
    ],
)
def test_ranges(text, values):
    assert [run["x"] for run in grid(f"x={text}")] == values.split()


def test_a_decimal_comma_is_text_unless_asked_for(read, capfd):
    content = "lr;batch_size\n0,001;32\n1,00E-04;a,1\n"
    assert [row["lr"] for row in read(content)] == ["0,001", "1,00E-04"]
    assert capfd.readouterr().err.count("line 2: '0,001'") == 1
    assert read(content, decimal_comma=True) == [
        {"lr": "0.001", "batch_size": "32"},
        {"lr": "1.00E-04", "batch_size": "a,1"},
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "has no runs"),
        ("lr,batch_size\n,\n", "has no runs"),
        ("lr,batch_size\n1,2\n\n3\n", "line 4 has no value for 'batch_size'"),
        ("lr,batch_size\n0,001,32\n", "line 2: '32' is in no named column"),
        ('lr,batch_size\n1,"2\n3,4\n', "line 2: a quote is never closed"),
        ("lr,LR\n1,2\n", "given twice"),
        ("lr\n" + "1\n" * (MAX_RUNS + 1), "over 100,000 runs"),
        ("lr\n" + "\n" * 400_000 + "1", "over 300,000 lines"),
        ("lr,batch_size\n" + "1," * 600_000, "a line of over 1 MiB"),
        ("lr,batch_size\n1,2" + "," * 20_000, "line 2 has over 16,384 columns"),
        ("lr,batch_size\n" + ("1,2" + "," * 10_000 + "\n") * 400, "over 3,000,000 cells"),
        (b"PK\3\4\0\0", "not text"),
    ],
    ids=range(12),
)
def test_bad_files_name_the_line(read, content, cause):
    with pytest.raises(UserError, match=cause):
        read(content)


CELLS = st.text("ab ,;\t|\"'\n{}$é=-", min_size=1, max_size=8).map(str.strip).filter(bool)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t"), st.sampled_from([0, 1]))
def test_whatever_a_csv_writer_saves_is_read_back(read, rows, delimiter, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([NAMES, *rows])
    assert read(text.getvalue()) == [dict(zip(NAMES, row)) for row in rows]


@given(st.text('lr,;"\n\r#\0 1{', max_size=30), st.text("a=,\\[]{ \n", max_size=10))
def test_any_text_gives_runs_or_one_line(read, content, param):
    for parse in (lambda: read(content), lambda: grid(param)):
        try:
            runs = parse()
        except UserError as error:
            assert "\n" not in str(error)
        else:
            assert runs and all(run.keys() == runs[0].keys() for run in runs)


@pytest.mark.parametrize(
    ("word", "filled"),
    [
        ("--lr={lr}/{LR}", "--lr=7/7"),
        ("{Batch Size}x{batch-size}", "8x8"),
        ('{"a":{"b":{lr}}}', '{"a":{"b":7}}'),
        ("+opt={name:adam,lr:{lr}}", "+opt={name:adam,lr:7}"),
        ("${lr} ${oc.env:HOME} {} {0} {1,2} {loss:.2f} {a b}", None),
        ("{{epoch}}-{{lr}}", "{epoch}-{lr}"),
    ],
)
def test_only_a_parameters_name_in_braces_is_replaced(word, filled):
    template = Template([word, "{lr}"], [("SIZE", "{batch_size}")])
    template.check(NAMES)
    assert template.filled({"lr": "7", "batch_size": "8"}) == ([filled or word, "7"], [("SIZE", "8")])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["{lr}", "{batch_sise}"], "did you mean {batch_size}"),
        (["{lr}", "{batch_size}", "{epoch}"], "write {{epoch}}"),
        (["${lr}", "{batch_size}"], "'lr' is not used"),
    ],
)
def test_misspelt_and_unused_names_are_refused(words, cause):
    with pytest.raises(UserError) as refusal:
        Template(words).check(NAMES)
    assert cause in str(refusal.value)


@given(st.text("a{}\\$\né"), st.sampled_from(["{lr}", "{run}", "\\1"]))
def test_a_value_arrives_as_it_is(text, trap):
    assert Template(["<{lr}>"]).filled({"lr": text + trap, "run": "1"}).args == [f"<{text}{trap}>"]
