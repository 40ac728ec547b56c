import csv

from cpulaunch.reports.tables import csv_text, markdown_table


def test_csv_has_every_key_and_no_formula():
    text = csv_text([{"name": "=1+1", "loss": -0.5}, {"name": " @x", "=key": "a,\nb"}])
    assert list(csv.reader(text.splitlines(keepends=True))) == [
        ["name", "loss", "'=key"],
        ["'=1+1", "-0.5", ""],
        ["' @x", "", "a,\nb"],
    ]


def test_a_markdown_cell_stays_one_cell():
    assert markdown_table(["a", "b"], [["x|\ny", "*"]], left=[0]) == "| a | b |\n|---|--:|\n| x\\| y | \\* |"
