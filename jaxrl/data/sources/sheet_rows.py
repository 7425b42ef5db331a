"""Rows from the sheets of an Excel workbook. A cell is the text that it shows, as in a CSV file saved from it."""

import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from itertools import chain, islice
from typing import Any, BinaryIO, NamedTuple
from zipfile import ZipFile

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.utils import get_column_letter
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from jaxrl.config.data import Source
from jaxrl.data.sources.cell_formats import UnknownFormat, date_text, general, number_text
from jaxrl.data.sources.limits import MAX_ROW_CHARACTERS, TOO_LONG, require_ordinary_expansion
from jaxrl.data.sources.paths import of_split
from jaxrl.data.sources.row import Row
from jaxrl.data.sources.table_rows import NO_HEADER, TITLE_LINES, Header, count_known
from jaxrl.errors import InputError, warn_once

MAX_UNPACKED = 2**31  # bytes of a workbook's XML. Its shared strings are kept in memory
MAX_ROW_TAGS = 2**18  # of XML. A row has at most 16,384 cells
ESCAPE = re.compile("_x(00[01][0-9A-F]|005F)_")  # of a control character, such as a carriage return
NOT_COMPUTED = "a formula that was never computed"


class Line(NamedTuple):
    number: int
    cells: list[str]
    faults: dict[int, str]  # by column, what a cell holds in place of a value


def read_workbook(name: str, file: BinaryIO, source: Source, known: Collection[str]) -> Iterator[Row]:
    """Reads the sheet that `source` names, or else each visible sheet that has a header."""
    with _as_damage(name), ZipFile(file) as archive:
        _require_workbook(name, archive)
        # XlsxWriter stores 0 for a formula's value, and leaves the rest to the program that opens the file.
        has_placeholders = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
        if any(part.startswith("xl/media/") for part in archive.namelist()):
            warn_once(f"the images within {name} are not read. Give their paths in a column named images.")
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it would lose in saving
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
    with _as_damage(name), closing(book):
        sheets = {sheet.title: _Sheet(name, sheet, has_placeholders) for sheet in book.worksheets}
        for title in _choose(name, sheets, source, known):
            yield from sheets[title].rows(f"{name}[{title}]" if len(sheets) > 1 else name, known)


def _require_workbook(name: str, archive: ZipFile) -> None:
    parts = archive.infolist()
    for part in parts:  # zipfile reads no more than the size that a part declares
        require_ordinary_expansion(name, part.compress_size, part.file_size, least=2**20)
    require_ordinary_expansion(name, sum(part.compress_size for part in parts), sum(part.file_size for part in parts))
    if "xl/workbook.xml" not in archive.namelist():
        raise InputError(f"{name} is a zip archive, and not an .xlsx workbook. Unpack it, or save it as .xlsx or CSV.")
    if sum(part.file_size for part in parts if not part.filename.startswith("xl/media/")) > MAX_UNPACKED:
        raise InputError(f"{name} unpacks to over {MAX_UNPACKED:,} bytes. Save it as CSV.")


def _choose(name: str, sheets: dict[str, "_Sheet"], source: Source, known: Collection[str]) -> list[str]:
    by_name = {title.strip().lower(): title for title in sheets}
    if named := by_name.get((source.subset or source.split or "").strip().lower()):
        return [named]
    if source.subset:
        raise InputError(f"{name} has no sheet named {source.subset}. It has {', '.join(sheets)}.")
    heads = {title: head for title, sheet in sheets.items() if (head := sheet.head())}
    reasons = {title: "has no header" for title, head in heads.items() if not _header_of(head, known)}
    reasons |= {title: "is hidden" for title in heads if sheets[title].is_hidden}
    if not (usable := [title for title in heads if title not in reasons]):
        if hidden := [title for title in heads if _header_of(heads[title], known)]:
            raise InputError(f"{name} has rows only in the hidden sheet {hidden[0]}. Name it in the set's `subset`.")
        raise InputError(f"{name} {NO_HEADER}" if heads else f"{name} is empty.")
    for title, reason in reasons.items():
        warn_once(f"the sheet {title!r} of {name} is not read, because it {reason}.")
    chosen = of_split(name, "sheet", usable, source.split) if len(usable) > 1 or source.split else usable
    if len(chosen) > 1:
        warn_once(f"the sheets {', '.join(map(repr, chosen))} of {name} are all read. The set's `subset` picks one.")
    return chosen


def _header_of(head: list[Line], known: Collection[str]) -> Line | None:
    best = max(head, key=lambda line: count_known(line.cells, known), default=None)
    return best if best and count_known(best.cells, known) else None


class _Parser(WorkSheetParser):
    """openpyxl's parser, which also notes formulas. Its public reader gives those or their values, but not both."""

    def parse_cell(self, element: Any) -> Any:
        return super().parse_cell(element) | {"is_formula": element.find(FORMULA_TAG) is not None}


class _RowByRow:
    """A sheet's XML. The parser holds a whole row, so this refuses one of more cells than a sheet can have."""

    def __init__(self, book: str, xml: BinaryIO) -> None:
        self._book, self._xml, self.tags = book, xml, 0

    def read(self, size: int = -1) -> bytes:
        self.tags += (chunk := self._xml.read(size)).count(b"<")
        if self.tags > MAX_ROW_TAGS:
            raise InputError(f"{self._book} has over {MAX_ROW_TAGS:,} XML tags for one row. Save it as CSV.")
        return chunk


class _Sheet:
    def __init__(self, book: str, sheet: Any, has_placeholders: bool) -> None:
        self._book, self._sheet, self._has_placeholders = book, sheet, has_placeholders
        self.is_hidden = sheet.sheet_state != "visible"
        self._merged: list[Any] = []  # known once all of the sheet is read

    def head(self) -> list[Line]:
        return list(islice(self._lines(), TITLE_LINES))

    def rows(self, name: str, known: Collection[str]) -> Iterator[Row]:
        head = list(islice(lines := self._lines(), TITLE_LINES))
        if not (top := _header_of(head, known)):
            raise InputError(f"{name} {NO_HEADER}")
        header = Header(name, top.number, top.cells, [line.cells for line in head if line.number < top.number])
        for number, cells, faults in chain(head[head.index(top) + 1 :], lines):
            if named := [column for column in faults if column < len(top.cells) and top.cells[column].strip()]:
                advice = ". Open the workbook in a spreadsheet program, and save it" * (
                    faults[named[0]] == NOT_COMPUTED
                )
                cell = f"{get_column_letter(named[0] + 1)}{number}"
                yield Row(name, number, problem=f"its cell {cell} holds {faults[named[0]]}{advice}")
            elif sum(map(len, cells)) > MAX_ROW_CHARACTERS:
                yield Row(name, number, problem=f"it has {TOO_LONG}")
            elif row := header.row(number, cells + [""] * (len(top.cells) - len(cells))):
                yield row
        if merged := [cells.coord for cells in self._merged if cells.max_row > max(cells.min_row, top.number)]:
            warn_once(f"{name} has merged cells, such as {merged[0]}. Only the first of their rows gets their value.")

    def _lines(self) -> Iterator[Line]:
        """The lines that are not blank. The size that a sheet declares is not trusted, since writers get it wrong."""
        book = self._sheet.parent
        with self._sheet._get_source() as xml:
            formats = book._date_formats, book._timedelta_formats
            parser = _Parser(
                source := _RowByRow(self._book, xml), self._sheet._shared_strings, True, book.epoch, *formats
            )
            for number, found in parser.parse():
                texts, faults, source.tags = {}, {}, 0
                for cell in found:
                    column, value = cell["column"] - 1, cell["value"]
                    is_missing = (value is None and cell["data_type"] != "str") or (
                        self._has_placeholders and value == 0
                    )
                    if cell.pop("is_formula") and is_missing:
                        faults[column] = NOT_COMPUTED
                    elif value is not None:
                        texts[column] = self._text(cell)
                        faults |= {column: f"the error {value}"} if cell["data_type"] == "e" else {}
                if faults or any(map(str.strip, texts.values())):
                    yield Line(number, [texts.get(column, "") for column in range(max(texts, default=0) + 1)], faults)
            self._merged = list(parser.merged_cells.mergeCell) if parser.merged_cells else []

    def _text(self, cell: dict[str, Any]) -> str:
        value = cell["value"]
        if isinstance(value, str):
            return ESCAPE.sub(lambda match: chr(int(match[1], 16)), value)
        if isinstance(value, bool):
            return str(value).upper()
        code = ReadOnlyCell(self._sheet, **cell).number_format or "General"
        if not isinstance(value, int | float):
            return value.isoformat() if code == "General" else date_text(value, code)
        try:
            return number_text(value, code)
        except UnknownFormat:
            warn_once(f"{self._book} has numbers in the format {code!r}, which are read without it.")
            return general(value)


@contextmanager
def _as_damage(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # openpyxl and the parsers under it raise many kinds
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise InputError(f"{name} is a damaged workbook ({cause}). Save it again, as .xlsx or CSV.") from None
