import csv
import io

import pytest

from satlab.delimited import DELIMITERS, MalformedRow, read_delimited

ROWS = [
    ["a, b; c", "two\nlines", "text"],
    ["1", "x|y", 'f(a, "b", c);\n\tg(d, e)'],
    ["2", "", "  It's, as 'they' say; odd"],
]


def read(content, **options):
    return read_delimited(io.StringIO(content), lambda names: "text" in names, **options)


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("delimiter", DELIMITERS)
def test_other_delimiters_in_names_and_fields_mislead_nothing(delimiter, quoting):
    csv.writer(file := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(ROWS)
    table = read(f"\n{file.getvalue()}")
    assert table.delimiter == delimiter
    assert [row[:2] for row in table.rows] == list(zip([2, 4, 6], ROWS, strict=True))


def test_one_column_has_the_default_delimiter():
    assert [row.fields for row in read("text\na, b\n", default="\t").rows] == [["text"], ["a, b"]]


def test_only_a_lenient_reading_passes_over_a_title_and_a_stray_quote():
    content = 'Runs, in "May\nsep=;\n\nid;text\n"1" ;a\n'
    rows = read(content, lenient=True).rows
    assert [row[:2] for row in rows] == [(4, ["id", "text"]), (5, ["1 ", "a"])]
    assert next(read(content).rows).line == 1
    with pytest.raises(MalformedRow) as raised:
        list(read(content, delimiter=";").rows)
    assert raised.value.line == 5
