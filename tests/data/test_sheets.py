"""Workbooks as people save them. Each format's expected text is what LibreOffice writes to CSV, less any padding."""

import io
import json
import time
import zipfile
from datetime import date, datetime, timedelta
from datetime import time as time_of_day

import openpyxl
import pytest

from jaxrl.config.data import DataConfig
from jaxrl.data.sources.mixing import open_rows
from jaxrl.errors import InputError

SHEET = "xl/worksheets/sheet1.xml"
MOMENT = datetime(2024, 3, 5, 14, 7, 9)
SHOWN = [
    (42, "General", "42"),
    (0.1 + 0.2, "General", "0.3"),
    (-1234567.891, "General", "-1234567.891"),
    (0.00001, "General", "0.00001"),
    (123456789012345, "General", "123456789012345"),
    (True, "General", "TRUE"),
    ("007", "@", "007"),
    (7, "000", "007"),
    (1.5, "0.00", "1.50"),
    (2.675, "0.00", "2.68"),
    (2.5, "0", "3"),
    (0.5, "#.##", ".5"),
    (0.256, "0.0%", "25.6%"),
    (1234567.5, "#,##0.00", "1,234,567.50"),
    (1234567, '0.0,,"M"', "1.2M"),
    (-5, '"$"#,##0.00', "-$5.00"),
    (-1234, "#,##0_);[Red](#,##0)", "(1,234)"),
    (9.5, "#,##0.00\\ [$€-407]", "9.50 €"),
    (1234.5, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$1,234.50"),
    (12345.678, "0.00E+00", "1.23E+04"),
    (1.75, "# ?/?", "1 3/4"),
    (0.5, "# ?/?", "1/2"),
    (5551234, "000\\-0000", "555-1234"),
    (3, 'General" kg"', "3 kg"),
    (date(2024, 3, 5), "yyyy-mm-dd", "2024-03-05"),
    (MOMENT, "dd/mm/yyyy hh:mm", "05/03/2024 14:07"),
    (MOMENT, "[$-409]dddd, mmmm d, yyyy;@", "Tuesday, March 5, 2024"),
    (MOMENT, "d-mmm-yy", "5-Mar-24"),
    (MOMENT, 'yyyy"年"m"月"d"日"', "2024年3月5日"),
    (time_of_day(14, 7), "h:mm AM/PM", "2:07 PM"),
    (time_of_day(0, 7, 9, 500_000), "mm:ss.0", "07:09.5"),
    (timedelta(hours=30, minutes=5), "[h]:mm:ss", "30:05:00"),
]


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, lines in sheets.items():
        sheet = book.create_sheet(title)
        for line in lines:
            sheet.append(line)
    return book


def formatted(cases):
    book = workbook(rows=[["prompt", "answer"], *([code, value] for value, code, _ in cases)])
    for cell, (_, code, _) in zip(book["rows"]["B"][1:], cases, strict=True):
        cell.number_format = code
    return book


@pytest.fixture
def read(tmp_path):
    def read(book, edits=(), **source):
        """`edits` are changes to the XML, for what other programs write and openpyxl cannot."""
        book.save(saved := io.BytesIO())
        with zipfile.ZipFile(saved) as old, zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as new:
            for name in old.namelist():
                content = old.read(name)
                for before, after in edits:
                    content = content.replace(before, after)
                new.writestr(name, content)
        return list(open_rows("data.train", DataConfig(train={"path": str(tmp_path / "a.xlsx"), **source})))

    return read


def test_a_cell_is_the_text_that_it_shows(read):
    assert [row.content["answer"] for row in read(formatted(SHOWN))] == [text for _, _, text in SHOWN]


def test_a_regional_date_is_iso_and_an_unknown_format_is_named(read, capsys):
    rows = read(formatted([(MOMENT, "mm-dd-yy", ""), (1500, "[>999]0,;0", "")]))
    assert [row.content["answer"] for row in rows] == ["2024-03-05", "1500"]
    assert "'[>999]0,;0', which are read without it" in capsys.readouterr().err


def test_a_title_blank_rows_and_notes_are_named_and_a_wrong_size_loses_no_row(read, capsys):
    turns = [{"role": "user", "content": "a"}]
    lines = [
        ["March"],
        [],
        [None, "Messages", "label"],
        [None, json.dumps(turns), False, "note"],
        [],
        [None, "b_x000D_"],
    ]
    rows = read(workbook(rows=lines), [(b'ref="A1:D6"', b'ref="A1"')])
    assert [(row.number, row.content) for row in rows] == [
        (4, {"messages": turns, "label": False}),
        (6, {"messages": "b\r", "label": None}),
    ]
    said = capsys.readouterr().err
    assert "is not read: 'March'" in said and "column 4 of" in said and "column 1 of" not in said


def test_a_formula_gives_its_value_and_a_row_with_an_error_or_no_value_is_bad(read):
    answers = ["=1+1", "=2+2", "=T(1)", "=1-1", "#DIV/0!"]
    book = workbook(rows=[["prompt", "answer"], *(["a", answer] for answer in answers)])
    edits = [(b"<v />", b"<v/>"), (b"<v></v>", b"<v/>"), (b"><f>T(1)", b' t="str"><f>T(1)')]
    edits += [(b"1+1</f><v/>", b"1+1</f><v>2</v>"), (b"1-1</f><v/>", b"1-1</f><v>0</v>")]
    found = [row.problem or row.content["answer"] for row in read(book, [*edits, (b' fullCalcOnLoad="1"', b"")])]
    assert found[0::2] == ["2", None, "its cell B6 holds the error #DIV/0!"] and found[3] == "0"
    assert found[1].startswith("its cell B3 holds a formula that was never computed")
    assert "never computed" in read(book, edits)[3].problem  # the 0 that XlsxWriter stores for any formula


def test_merged_cells_fill_only_their_first_row_with_a_warning(read, capsys):
    book = workbook(rows=[["system", "prompt"], ["s", "a"], [None, "b"]])
    book["rows"].merge_cells("A2:A3")
    assert [row.content["system"] for row in read(book)] == ["s", None]
    assert "merged cells, such as A2:A3" in capsys.readouterr().err


def test_every_sheet_is_read_or_named(read, capsys):
    book = workbook(notes=[["Read me"]], empty=[], **{name: [["prompt"], [name]] for name in ("one", "old", "two")})
    book["old"].sheet_state = "hidden"
    assert [(row.file[-11:], row.content["prompt"]) for row in read(book)] == [
        ("a.xlsx[one]", "one"),
        ("a.xlsx[two]", "two"),
    ]
    said = capsys.readouterr().err
    assert "'notes'" in said and "no header" in said and "'old'" in said and "hidden" in said and "'empty'" not in said
    assert [row.content for key in ("subset", "split") for row in read(book, **{key: "Old"})] == [{"prompt": "old"}] * 2
    with pytest.raises(InputError, match=r"no sheet named three\. It has notes, empty, one"):
        read(book, subset="three")

    book = workbook(**{name: [["prompt"], [name]] for name in ("train set", "test set")})
    assert [row.content for row in read(book, split="test")] == [{"prompt": "test set"}]
    with pytest.raises(InputError, match="several splits"):
        read(book)


def test_a_folder_gives_its_workbooks_unless_it_has_other_data(tmp_path, capsys):
    workbook(rows=[["prompt"], ["sheet"]]).save(tmp_path / "train.xlsx")
    (tmp_path / "~$train.xlsx").write_text("Excel's lock")
    config = DataConfig(train={"path": str(tmp_path), "split": "train"})
    assert [row.content for row in open_rows("data.train", config)] == [{"prompt": "sheet"}]
    assert not capsys.readouterr().err
    (tmp_path / "train.csv").write_text("prompt\ntable")
    (tmp_path / "more").mkdir()
    (tmp_path / "more" / "b.jsonl").write_text("{}")
    assert [row.content for row in open_rows("data.train", config)] == [{"prompt": "table"}]
    assert "not read, such as 'more/b.jsonl', 'train.xlsx'" in capsys.readouterr().err


def test_a_zip_bomb_and_another_archive_are_refused_unread(tmp_path):
    for part, size, message in ((SHEET, 2**24, "compression bomb"), ("rows.csv", 9, "not an .xlsx workbook")):
        with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(part, b" " * size)
        started = time.process_time()
        with pytest.raises(InputError, match=message):
            open_rows("data.train", DataConfig(train=str(tmp_path / "a.xlsx")))
        assert time.process_time() - started < 2


def test_a_row_of_more_cells_than_a_sheet_has_is_refused(read, monkeypatch):
    monkeypatch.setattr("jaxrl.data.sources.sheet_rows.MAX_ROW_TAGS", 2000)
    cells = b"".join(b'<c s="%d"/>' % n for n in range(5000))
    with pytest.raises(InputError, match="over 2,000 XML tags"):
        read(workbook(rows=[["prompt"], ["a"]]), [(b'<row r="2">', b'<row r="2">' + cells)])
