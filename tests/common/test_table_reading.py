"""Tests that each way of saving a table gives the same values, or an error that says where."""

import csv
import datetime
import decimal
import io
import random
import re
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fedloom.common.errors import InputError
from fedloom.common.tables.cell_syntax import normalize_key
from fedloom.common.tables.reading import find_tables, read_table
from fedloom.common.tables.table import ColumnNamesError

CLEAN = "age,weight,ill\n63,70.5,yes\n41,,no\n58,1200.25,yes\n"
VALUES = {"age": [63, 41, 58], "weight": [70.5, None, 1200.25], "ill": ["yes", "no", "yes"]}
ROWS = [["age", "weight", "ill"], [63, 70.5, "yes"], [41, None, "no"], [58, 1200.25, "yes"]]
BODY = CLEAN.partition("\n")[2]


def cells(table, key):
    column = table.column(key)
    assert (column.numbers.dtype, column.codes.dtype) == (np.float64, np.int32)
    assert len(column.numbers) == len(column.codes) == len(table)
    return [
        normalize_key(column.words[code]) if code >= 0 else None if np.isnan(number) else number
        for number, code in zip(column.numbers.tolist(), column.codes, strict=True)
    ]


def values(table):
    return {key: cells(table, key) for key in table.names}


@pytest.fixture
def text(tmp_path):
    def read(content, name="t.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(tmp_path / name, **options)

    return read


@pytest.fixture
def column(text):
    return lambda *found: text("id|x\n" + "".join(f"1|{cell}\n" for cell in found))


@pytest.fixture
def workbook(tmp_path):
    def read(*sheets, change=lambda book: None, **options):
        book = openpyxl.Workbook()
        for number, rows in enumerate(sheets):
            sheet = book.create_sheet(f"S{number}")
            for row in rows:
                sheet.append(row)
        change(book)
        book.save(tmp_path / "t.xlsx")
        return read_table(tmp_path / "t.xlsx", **options)

    return read


@pytest.fixture
def parquet(tmp_path):
    def read(**columns):
        pq.write_table(pa.table(columns), tmp_path / "t.parquet", row_group_size=2)
        return read_table(tmp_path / "t.parquet")

    return read


SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN,
    "no last line break": CLEAN.strip(),
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",,", ",?,").replace(",", " "),
    "decimal commas": SEMICOLONS,
    "thousands": SEMICOLONS.replace("1200", "1.200"),
    "stated separator": "\ufeffsep=:\n" + CLEAN.replace(",", ":"),
    "title": "Patients of Zürich, 2024\nExported by: me\n\n" + CLEAN,
    "titles with commas": "Patients, Basel, 2024\nBy A, B, and C\n" + SEMICOLONS,
    "padded title": "Patients,,\nSite:,Basel,\nYear:,2024,\n,,\n" + CLEAN,
    "title that is a name": "Ill\n\n" + CLEAN,
    "title of two lines": '"Patients\nof Basel"\n' + CLEAN,
    "empty rows": "\n\n" + CLEAN.replace("\n", '\n\n,,\n  \n,\n"",""\n'),
    "spaces around": CLEAN.replace(",", " , "),
    "spaces before quotes": CLEAN.replace("ill", ' "ill"').replace("yes", ' "yes"'),
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.split()),
    "separator after each row": "age,weight,ill\n" + BODY.replace("\n", ",\n"),
    "separator after the header": "age,weight,ill,\n" + BODY,
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.split()),
    "order, case and spelling": "ILL, Age ,Weight\nYes,63.0,70.50\nNO,41,N/A\nyes,5.8e1,1200.25\n",
}


@pytest.mark.parametrize("expected", [(), ("ill",), tuple(VALUES)])
@pytest.mark.parametrize("way", SAVED)
def test_each_way_of_saving_gives_the_values_of_the_clean_file(text, way, expected):
    assert values(text(SAVED[way], expected=expected)) == VALUES


@pytest.mark.parametrize("way", SAVED)
def test_a_header_counts_though_names_are_given(text, way):
    assert values(text(SAVED[way], columns=["Weight", "ill", "age"])) == VALUES


@pytest.mark.parametrize("above", ["", "\ufeff", "Patients\n", "Patients,,\n,,\n"])
def test_given_names_serve_a_file_with_no_header(text, above):
    assert values(text(above + BODY, columns=list(VALUES))) == VALUES


@pytest.mark.parametrize(
    ("content", "options", "found"),
    [
        ("a,b\n1,x", {}, {"a": [1], "b": ["x"]}),
        ("1,x", {"columns": "ab"}, {"a": [1], "b": ["x"]}),
        ("full name\nAda King\nAl Li\n", {}, {"full name": ["ada king", "al li"]}),
        ("a\n1,5\n2\n2,5\n", {"expected": "a"}, {"a": [1.5, 2, 2.5]}),
        (",a\n0,x\n1,y\n", {}, {"column 1": [0, 1], "a": ["x", "y"]}),
        ("a,b,\nx,y,z\nu,v,w\n", {}, {"a": ["x", "u"], "b": ["y", "v"], "column 3": ["z", "w"]}),
        ("0,1,y\n0,1,2\n", {"expected": "y"}, {"0": [0], "1": [1], "y": [2]}),
        ("x,,\ny,1,2\nz,3,4\n", {"columns": "abc"}, {"a": list("xyz"), "b": [None, 1, 3]}),
        ("?,?\n1,2\n", {"columns": "ab"}, {"a": [None, 1], "b": [None, 2]}),
        ("a,b\nhi,ham\nbuy,spam\n", {"expected": ["spam"]}, {"b": ["ham", "spam"]}),
        ("a,b\nx;y,1\nz;w,2\n", {}, {"a": ["x;y", "z;w"]}),
        ('a,b\n"x,\n""y""",1\n5" z,2\n', {}, {"a": ['x, "y"', '5" z'], "b": [1, 2]}),
        ("a,b\ngood,1\nbad,2\naverage,3\n", {}, {"b": [1, 2, 3]}),
        ("a,b\nx,\ny,\nsome much longer text,\n", {}, {"b": [None] * 3}),
        ("1.5,x;y\n", {"columns": "ab"}, {"a": [1.5], "b": ["x;y"]}),
        ("Site:,7\n\na,b\n1,2\n", {}, {"a": [1], "b": [2]}),
    ],
)
def test_small_and_odd_tables_lose_no_row(text, content, options, found):
    assert found.items() <= values(text(content, **options)).items()


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "t.csv is empty"),
        ("a,b\n,\n", {}, "no rows of data"),
        (BODY, {"expected": ["ill"]}, "no header: row 1 holds 63, 70.5, yes.*--columns"),
        ("p,x\ne,x\np,y\n", {}, "no header"),
        (BODY, {"columns": "ab"}, "has 3 columns, but --columns gives 2 names"),
        (BODY, {"columns": "abcd"}, "has 3 columns, but --columns gives 4 names"),
        (CLEAN, {"columns": "abc"}, "row 1 looks like a header"),
        ("a,q\nx,y\nz,w\n", {"columns": "ab"}, "row 1 looks like a header"),
        ("63,7\n" + BODY, {"columns": "abc"}, "row 1 has 2 cells where the table has 3"),
        ("Patients of one site,\n,\nx,1\ny,2\n", {"columns": "ab"}, "row 1 looks like a total or"),
        ("a,b\n1,2\n3,4\n5,6,7\n8,9,1\n2,3,4\n", {}, "row 4 has 3 cells where the table has 2"),
        ("a,b,c\n1,2\n3,4,5\n6,7,8\n", {}, "row 2 has 2 cells"),
        ("a,b\n1,2,3\n4,5,6\n", {}, "row 2 has 3 cells"),
        ("a,b\n" + "1,2,\n" * 200 + "1,2,3\n", {}, "row 202 has 3 cells where the table has 2"),
        ("1,2,no\n" + CLEAN, {"expected": ["ill"]}, "row 1 looks like data"),
        (CLEAN + "\nSource: the ward\n", {}, "row 6 has 1 cell .*Source: the ward"),
        (CLEAN + "Source: the ward,,\n", {}, "row 5 looks like a total or a note"),
        (CLEAN + "Total,1270.75,\n", {}, "row 5 looks like a total or a note"),
        (CLEAN + CLEAN, {}, "row 5 repeats the header"),
        ("age,weight,ill\nyears,kg,\n" + BODY, {}, "row 2 looks like units"),
        ("age,weight,ill\n-,-,\n" + BODY, {}, "row 2 looks like units"),
        ('a,b\n1,"x\n2,y\n3,z\n', {}, "row 2 has a quote"),
        ('a,b\n1,"x\n2,y\n3,"z"\n4,w\n', {}, "row 2 has a quote"),
        ("a,b\n" + "1,2\n" * 200 + '1,"x\n2,y\n', {}, "row 202 has a quote"),
        ('a,b,c\n1,x,2\n3,",4\n5,",6\n', {}, "row 3 has a quote"),
        ('"Title\n' + CLEAN, {}, "row 1 has a quote"),
        ("a,b, A\n1,2,3\n", {}, "columns 1 and 3 are both called A"),
        ("a   b\n1   2\n10  3\n", {}, "lines its columns up with spaces"),
        ("a,b\n1,é\n".encode("cp1252"), {}, "not UTF-8"),
        (CLEAN.encode("utf-16"), {}, "not UTF-8"),
        (CLEAN.encode("utf-16-le"), {}, "not UTF-8"),
        pytest.param(
            b"a,b\n" + (b"1," + b"x" * 300 + b"\n") * 8000 + b"1,\xe9\n", {}, "not UTF-8", id="late"
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_ambiguous_layout_is_refused_with_the_row_that_causes_it(
    text, content, options, message
):
    with pytest.raises(InputError, match=message) as raised:
        text(content, **options)
    assert isinstance(raised.value, ColumnNamesError) == ("--columns" in str(raised.value))


@pytest.mark.parametrize(
    ("written", "found"),
    [
        ([".7", "7.", "1e3", "+2", " 3\u00a0", "\u22124.5"], [0.7, 7, 1000, 2, 3, -4.5]),
        (["1,234", "0,5", "1.234", "1.234,5"], [1.234, 0.5, 1234, 1234.5]),
        (["1,234", "0.5", "1.234", "1,234.5"], [1234, 0.5, 1.234, 1234.5]),
        (["1,234", "1,234,567", "1,23,456"], [1234, 1234567, 123456]),
        (["1 234,5", "1'234.5", "1\u202f000"], [1234.5, 1234.5, 1000]),
        (["1,234E+03", "0,123"], [1234, 0.123]),
        (["\uff16\uff11.5", "\u200b2"], [61.5, 2]),
        (["", "?", "NA", "n/a", "NaN", "NULL", "#N/A", "-", "None", "1"], [None] * 9 + [1]),
        (["None", "mild", "?", "inf"], ["none", "mild", None, "inf"]),
        (["none", ""], ["none", None]),
        (["1", "1,2,3", "12 34", "5%", "1_0"], [1, "1,2,3", "12 34", "5%", "1_0"]),
    ],
)
def test_cells_are_numbers_words_or_missing(column, written, found):
    assert cells(column(*written), "x") == found


@pytest.mark.parametrize(
    ("content", "found"),
    [
        ("x;y\n1,234;0,5\n", 1.234),
        ("x;y\n1.234;0,5\n", 1234),
        ("x;y\n1.234;0.5\n", 1.234),
        ('x,y\n"1,234",0.5\n', 1234),
        ("x,y\n1.234,1\n", 1.234),
        ("x,y\n1.234,192.168.100.200\n1,10.0.0.1\n", 1.234),
    ],
)
def test_the_rest_of_the_file_settles_a_decimal_mark(text, content, found):
    assert cells(text(content), "x")[0] == found


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (["5", "1,234"], "1,234 may mean 1234"),
        (["5", "1.234"], "1.234 may mean 1234"),
        (["0.5", "1,234", "0,5"], "1,234 may mean 1234"),
        (["5", "-Inf"], "-Inf is infinite"),
        (["5", "2e30"], "2e30 is infinite or past 1e"),
        (["5", "1e999"], "1e999 is infinite"),
        (["5", "#DIV/0!"], "the spreadsheet has #DIV/0!"),
    ],
)
def test_a_bad_cell_is_an_error_only_when_its_column_is_used(column, written, message):
    table = column(*written)
    assert cells(table, "id") == [1] * len(written)
    with pytest.raises(InputError, match=f"t.csv, row 3, column x: {message}"):
        table.column("x")


@pytest.mark.parametrize("mark", ".,")
@pytest.mark.parametrize(
    ("odd", "found"),
    [("7", 7), ("", None), ("nUlL", None), ("None", None), ("nan(1)", "nan(1)"), ("1 000", 1000)],
)
def test_many_different_numbers_read_as_a_few_do(column, mark, odd, found):
    numbers = np.random.default_rng(0).normal(0, 100, 900).round(3).tolist()
    written = [str(number).replace(".", mark) for number in numbers]
    assert cells(column(*written, odd), "x") == [*numbers, found]


def test_zero_has_no_sign(column, parquet):
    for table in column("-0", "-0.0"), parquet(x=[-0.0]):
        assert not np.signbit(table.column("x").numbers).any()


def test_a_word_keeps_its_most_common_spelling(column):
    found = column("yes", "Yes ", " Yes", "no", "No", "Straße", "STRASSE", "a  b").column("x")
    assert list(found.words) == ["a  b", "No", "STRASSE", "Yes"]
    assert found.codes.tolist() == [3, 3, 3, 1, 1, 2, 2, 0]
    assert normalize_key(" Zu\u0308RICH\u00a0 West") == "zürich west"


def test_a_cell_is_located_by_the_line_that_an_editor_shows(text):
    table = text('Title\n\nNote,Age\n"two\nlines",1\n\n,\n \nx,2\n', name="a [1]*.CSV")
    assert table.names == {"note": "Note", "age": "Age"}
    assert table.locate(0, "age") == "a [1]*.CSV, row 4, column Age"
    assert table.locate(1, "age") == "a [1]*.CSV, row 9, column Age"
    assert table.cells().to_pydict() == {"Note": ["two\nlines", "x"], "Age": ["1", "2"]}


@settings(max_examples=60)
@given(
    st.lists(st.text('ab ,;|\t"\n1é', max_size=8), min_size=1, max_size=6),
    st.sampled_from(",;|\t"),
    st.sampled_from(["\n", "\r\n"]),
)
def test_any_text_that_a_csv_writer_saves_comes_back(tmp_path, notes, separator, ending):
    # A cell whose last line is a whole row cannot be told from two stray quotes, and is refused.
    whole_row = f"(?s).+\n[^\n{separator}]+[{separator}][^\n{separator}]+"
    assume(not any(re.fullmatch(whole_row, note) for note in notes))
    saved = io.StringIO()
    rows = [("id", "note"), *enumerate(notes)]
    csv.writer(saved, delimiter=separator, lineterminator=ending).writerows(rows)
    (tmp_path / "t.csv").write_bytes(saved.getvalue().encode())
    assert read_table(tmp_path / "t.csv", expected=["id"]).cells()["note"].to_pylist() == notes


def test_line_breaks_in_cells_survive_a_file_of_several_blocks(text):
    lengths = random.Random(0).choices(range(400), k=25_000)
    table = text("n,t\r\n" + "".join(f'{n},"{"x" * n}\r\ny"\r\n' for n in lengths))
    assert cells(table, "n") == lengths
    assert table.cells()["t"].to_pylist() == ["x" * n + "\r\ny" for n in lengths]


def test_a_workbook_gives_the_values_of_its_csv(workbook):
    assert values(workbook(ROWS)) == VALUES
    moved = workbook([["Patients"], [], *([None, *row] for row in ROWS[:2]), [], [None, *ROWS[2]]])
    assert values(moved) == {key: found[:2] for key, found in VALUES.items()}
    assert moved.locate(1, "ill") == "t.xlsx, row 6, column ill"
    assert values(workbook(ROWS[1:], columns=list(VALUES))) == VALUES


def test_a_workbook_has_types_of_its_own(workbook):
    day, time = datetime.date(2024, 3, 1), datetime.datetime(2024, 3, 1, 9, 30)
    rows = [["a", "b", "c", "d"], [True, day, 1.234, "x"], [False, time, "0,5"], [1, None, -1.5e-7]]
    table = workbook(rows, change=lambda book: book["S0"].merge_cells("D2:D3"))
    assert values(table) == {
        "a": ["true", "false", 1],
        "b": ["2024-03-01", "2024-03-01 09:30:00", None],
        "c": [1.234, 0.5, -1.5e-7],
        "d": ["x", "x", None],
    }


@pytest.mark.parametrize(
    ("cell", "message"),
    [("#DIV/0!", "the spreadsheet has #DIV/0!"), ("=1+1", "its formula has no")],
)
def test_a_workbook_s_error_is_not_taken_for_a_missing_value(workbook, cell, message):
    table = workbook([["a", "b"], ["#N/A", 1], [2, 3], [None, cell]])
    assert cells(table, "a") == [None, 2, None]
    with pytest.raises(InputError, match=f"t.xlsx, row 4, column b: {message}"):
        table.column("b")


def test_formulas_as_excel_saves_them_give_their_results(workbook, tmp_path):
    workbook([["a", "b", "c"], ["=1+1", "=1/0", '=""']])
    with (
        zipfile.ZipFile(tmp_path / "t.xlsx") as old,
        zipfile.ZipFile(tmp_path / "u.xlsx", "w") as new,
    ):
        for name in old.namelist():
            head, row, rest = old.read(name).partition(b'<row r="2">')
            if row:
                rest = (
                    b'<c r="A2"><f>1+1</f><v>2</v></c>'
                    b'<c r="B2" s="0" t="e"><f>1/0</f><v>#DIV/0!</v></c>'
                    b'<c r="C2" t="str"><f>""</f><v/></c>' + rest[rest.index(b"</row>") :]
                )
            new.writestr(name, head + row + rest)
    table = read_table(tmp_path / "u.xlsx")
    assert cells(table, "a") + cells(table, "c") == [2, None]
    with pytest.raises(InputError, match="row 2, column b: the spreadsheet has #DIV/0!"):
        table.column("b")


def test_the_sheet_with_the_expected_columns_is_taken(workbook):
    legend = [["name", "meaning"], ["age", "in years"], ["ill", "the outcome"]]
    assert values(workbook(legend, ROWS, expected=["ill"])) == VALUES
    hidden = workbook(ROWS[:2], ROWS, change=lambda b: setattr(b["S0"], "sheet_state", "hidden"))
    assert values(hidden) == VALUES
    for sheets, expected in ((legend, ROWS), ()), ((ROWS, ROWS), ["ill"]):
        with pytest.raises(InputError, match=r"several sheets .*: S0, S1"):
            workbook(*sheets, expected=expected)


def test_parquet_gives_the_values_of_its_csv(parquet):
    table = parquet(
        single=pa.array([0.1, None, 16.3], pa.float32()),
        exact=[decimal.Decimal("0.30"), None, decimal.Decimal("1.10")],
        flag=[True, False, None],
        day=[datetime.date(2024, 3, 1), None, None],
        time=[datetime.datetime(2024, 3, 1), datetime.datetime(2024, 3, 1, 9, 30), None],
        kind=pa.array(["A", "b", "a"]).dictionary_encode(),
        text=["1.234", "NA", None],
        nothing=[None] * 3,
        __index_level_0__=[4, 7, 9],
    )
    assert table.cells()["single"].type == pa.float32()
    assert values(table) == {
        "single": [0.1, None, 16.3],
        "exact": [0.3, None, 1.1],
        "flag": ["true", "false", None],
        "day": ["2024-03-01", None, None],
        "time": ["2024-03-01", "2024-03-01 09:30:00", None],
        "kind": ["a", "b", "a"],
        "text": [1.234, None, None],
        "nothing": [None] * 3,
    }


def test_a_float32_gives_the_number_that_numpy_prints(tmp_path):
    draw = np.random.default_rng(0)
    bits = draw.integers(0, 2**32, 20_000, np.uint32).view(np.float32)
    usual = draw.normal(0, 100, 20_000)
    singles = np.concatenate(
        [bits[np.abs(bits) < 1e29], usual, usual.round(2), 2.0 ** np.arange(-90, 90), [0]],
        dtype=np.float32,
    )
    pq.write_table(pa.table({"x": singles}), tmp_path / "t.parquet")
    found = read_table(tmp_path / "t.parquet").column("x").numbers
    np.testing.assert_array_equal(found, singles.astype(str).astype(float))


def test_parquet_with_text_that_is_not_utf_8_is_refused(parquet):
    with pytest.raises(InputError, match="cannot be read as Parquet"):
        parquet(a=pa.array([b"caf\xe9"]).view(pa.string()))


def test_what_parquet_holds_besides_numbers_and_words_is_refused(parquet):
    table = parquet(a=[1.0, float("inf")], b=[[1], [2]])
    with pytest.raises(InputError, match="row 2, column a: inf is infinite"):
        table.column("a")
    with pytest.raises(InputError, match="column b: it holds list"):
        table.column("b")


@pytest.mark.parametrize("name", ["t.xlsx", "t.xls", "t.parquet"])
def test_a_file_of_another_kind_than_its_name_is_refused(text, name):
    with pytest.raises(InputError, match=f"{name} cannot be read as"):
        text(CLEAN, name=name)


def test_a_file_that_is_absent_is_an_input_error(tmp_path):
    for name in "t.csv", "t.xlsx", "t.parquet":
        with pytest.raises(InputError, match="No such file"):
            read_table(tmp_path / name)


def test_tables_past_the_limits_are_refused(text, workbook, parquet, monkeypatch):
    names = [f"c{number}" for number in range(1001)]
    assert len(text(",".join(names[1:]) + "\n" + "1," * 1000).names) == 1000
    with pytest.raises(InputError, match="more than 1,000 columns"):
        text(",".join(names) + "\n" + "1," * 1000 + "1")
    with pytest.raises(InputError, match="more than 1,000 columns"):
        workbook(ROWS, change=lambda book: book["S0"].cell(1_048_576, 16_384, "stray"))
    with pytest.raises(InputError, match="more than 60,000,000 cells"):
        workbook(ROWS, change=lambda book: book["S0"].cell(1_048_576, 900, "stray"))
    for module in "table", "csv_reader":
        monkeypatch.setattr(f"fedloom.common.tables.{module}.MAX_ROWS", 3)
    assert len(text(CLEAN + ",,\n" * 9)) == len(text("a,b\n" + '1,"x\ny\nz"\n' * 3)) == 3
    with pytest.raises(InputError, match="more than 3 rows"):
        text(CLEAN + BODY + "a ragged row that is never parsed")
    with pytest.raises(InputError, match="more than 3 rows"):
        parquet(a=[1, 2, 3, 4])


def test_only_tables_are_found_in_a_folder(tmp_path):
    tables = ["a.CSV", "b.xlsx", "c.data", "notes.csv", "ward.txt"]
    for name in *tables, ".a.csv", "~$b.xlsx", "README.txt", "LICENSE.TXT", "c.names":
        (tmp_path / name).touch()
    (tmp_path / "folder.csv").mkdir()
    assert [path.name for path in find_tables(tmp_path)] == tables


@pytest.mark.parametrize(
    ("site", "rows"), [("cleveland", 303), ("hungarian", 294), ("switzerland", 123), ("va", 200)]
)
def test_the_heart_disease_files_read_as_numpy_reads_them(real_data, site, rows):
    path = real_data / "heart" / f"processed.{site}.data"
    if not path.exists():
        pytest.skip("FEDLOOM_TESTS_DATA has no heart/")
    table = read_table(path, columns="abcdefghijklmn")
    found = np.stack([table.column(key).numbers for key in table.names], axis=1)
    assert len(table) == rows
    np.testing.assert_array_equal(found, np.genfromtxt(path, delimiter=","))
    with pytest.raises(InputError, match="--columns"):
        read_table(path, expected=["n"])


@pytest.mark.parametrize("separator", "\t,")
@pytest.mark.parametrize("gap", [1, 20])
@pytest.mark.parametrize("order", [1, -1])
def test_two_stray_quotes_in_a_table_of_two_columns_lose_no_row(text, separator, gap, order):
    rows = [["question", "topic"], *(["the card lost", "Cards"] for _ in range(30))]
    rows[4][0], rows[4 + gap][0] = '"the card lost', 'the card lost"'
    with pytest.raises(InputError, match="row 5 has a quote"):
        text("\n".join(separator.join(row[::order]) for row in rows), expected=["topic"])


def save_ods(path, *rows):
    """Write an OpenDocument file from the XML of each row's cells."""
    names = "office", "table", "text", "manifest"
    spaces = " ".join(f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in names)
    spaces += (
        ' xmlns:calcext="urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0"'
    )
    body = "".join(
        f'<table:table-row table:number-rows-repeated="{count}">{cells}</table:table-row>'
        for count, cells in rows
    )
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", f"<manifest:manifest {spaces}/>")
        book.writestr(
            "content.xml",
            f"<office:document-content {spaces}><office:body><office:spreadsheet>"
            f'<table:table table:name="S">{body}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    return path


def ods_cell(value, more=""):
    if value is None:
        return f"<table:table-cell {more}/>"
    kind = '"string"' if isinstance(value, str) else f'"float" office:value="{value}"'
    return (
        f"<table:table-cell office:value-type={kind} {more}><text:p>{value}</text:p>"
        "</table:table-cell>"
    )


def test_an_opendocument_file_gives_the_values_of_its_csv(tmp_path):
    padding = ods_cell(None, 'table:number-columns-repeated="16381"')  # As LibreOffice writes it.
    rows = [(1, "".join(map(ods_cell, row)) + padding) for row in ROWS]
    assert values(read_table(save_ods(tmp_path / "t.ods", *rows, (1_048_572, padding)))) == VALUES

    error = ods_cell("#DIV/0!", 'office:string-value="" calcext:value-type="error"')
    merged = ods_cell(7, 'table:number-rows-spanned="2"') + ods_cell(1) + ods_cell("no")
    covered = "<table:covered-table-cell/>" + error + ods_cell("no")
    path = save_ods(tmp_path / "u.ods", rows[0], (2, rows[1][1]), (1, merged), (1, covered))
    table = read_table(path)
    assert cells(table, "age") == [63, 63, 7, 7]
    with pytest.raises(InputError, match="row 5, column weight: the spreadsheet has #DIV/0!"):
        table.column("weight")


def test_a_small_workbook_that_would_take_much_memory_is_refused(workbook, tmp_path, monkeypatch):
    monkeypatch.setattr("fedloom.common.tables.excel_reader.BASE_MEMORY", 50 << 20)
    with pytest.raises(InputError, match=r"t\.xlsx, sheet S1, .* a stray value far from the table"):
        workbook(ROWS, [["notes"]], change=lambda book: book["S1"].cell(1_048_576, 50, "stray"))
    many = ods_cell("x" * 1000, 'table:number-columns-repeated="900"')
    with pytest.raises(InputError, match=r"t\.ods .* takes more than 5. MB"):
        read_table(save_ods(tmp_path / "t.ods", (50_000, many)))


def test_json_lines_give_the_values_of_their_csv(text):
    lines = [
        '{"age": 63, "weight": 70.5, "ill": "yes"}',
        "",
        '{"ill": "no", "age": "41"}',
        '{"age": 58.0, "weight": 1200.25, "ill": "yes"}',
    ]
    table = text("\r\n".join(lines), name="t.jsonl")
    assert values(table) == VALUES and table.locate(1, "age") == "t.jsonl, row 3, column age"

    table = text('{"a": true, "b": 1.234}\n{"a": null, "b": "0,5", "c": [1]}', name="t.jsonl")
    assert (cells(table, "a"), cells(table, "b")) == (["true", None], [1.234, 0.5])
    with pytest.raises(InputError, match=r"row 2, column c: it holds lists .* use --chat"):
        table.column("c")
    with pytest.raises(InputError, match=r"t\.jsonl, line 3: it is not valid JSON"):
        text("\n".join([*lines[:2], '{"age": 41,']), name="t.jsonl")
