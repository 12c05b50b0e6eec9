"""Reads a MovieLens ratings file: GroupLens's `u.data`, `ratings.dat` or `ratings.csv`, or RecBole's `.inter`."""

import io
import re
from pathlib import Path

import pandas as pd
import webencodings

COLUMNS = ("user", "movie", "rating", "time")
_NAMES = {
    "user": ("user", "userid"),
    "movie": ("movie", "movieid", "item", "itemid"),
    "rating": ("rating",),
    "time": ("time", "timestamp"),
}
_FILES = ("u.data", "ratings.dat", "ratings.csv", "*.inter")
_SEPARATORS = ("\t", ";", ",", "|")
_LINES_ABOVE_HEADER = 20


class RatingsError(ValueError):
    """The file cannot be read as ratings. The message names the line."""


def read_ratings(path: Path) -> pd.DataFrame:
    """One row a rating, with `COLUMNS`. The contents decide the layout, not the name. `path` may be the folder."""
    path = _find_file(path)
    try:
        return _parse(_text_of(path))
    except RatingsError as error:
        raise RatingsError(f"{path}: {error}") from None


def _find_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    found = [file for pattern in _FILES for file in sorted(path.glob(pattern))]
    if len(found) != 1:
        raise RatingsError(f"{path}: holds {len(found)} of {', '.join(_FILES)}; give the path of one ratings file")
    return found[0]


def _text_of(path: Path) -> str:
    try:
        contents = path.read_bytes()
    except OSError as error:
        raise RatingsError(error.strerror) from None
    if contents.startswith((b"PK\x03\x04", b"\x1f\x8b")):
        raise RatingsError("this is an archive or a workbook; unpack it, or save it as CSV")
    text, _ = webencodings.decode(contents, "utf-8")  # or what its byte order mark says
    # pandas parses separators of one character many times faster, and would end a field at a NUL.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("::", "\t").replace("\0", "\ufffd")


def _parse(text: str) -> pd.DataFrame:
    skipped, separator, fields = _layout(text)
    body = "".join(text.split("\n", skipped)[skipped:])
    table = _table(body.replace(",", ".") if separator == ";" else body, separator, len(fields), skipped)
    if table.empty:
        raise RatingsError("there are no ratings in it")
    extra = table[len(fields)].dropna()
    problems = [(extra.index[0], f"there are more than {len(fields)} fields")] if len(extra) else []
    ratings = pd.DataFrame(index=table.index)
    for name in COLUMNS:
        given = table[fields.index(name)]
        values = ratings[name] = pd.to_numeric(given, errors="coerce")
        if name == "rating":
            valid, wanted = values.between(0.5, 5) & (values % 0.5 == 0), "from 0.5 to 5, in halves"
        else:
            valid, wanted = values.between(0, 2**53 - 1) & (values % 1 == 0), "a whole number from 0 up"
        if not valid.all():
            line = valid.idxmin()
            found = "missing" if pd.isna(given[line]) else repr(str(given[line]))
            problems.append((line, f"the {name} is {found}, but must be {wanted}"))
    if problems:
        raise RatingsError("line {}: {}".format(*min(problems, key=lambda problem: problem[0])))
    types = {"user": "int64", "movie": "int64", "rating": "float64", "time": "int64"}
    return ratings.astype(types).reset_index(drop=True)


def _layout(text: str) -> tuple[int, str, list[str]]:
    """How many lines come before the ratings, the separator, and what each field holds."""
    for number, line in enumerate(text.split("\n", _LINES_ABOVE_HEADER)[:_LINES_ABOVE_HEADER], 1):
        separator = max(_SEPARATORS, key=line.count) if any(each in line for each in _SEPARATORS) else r"\s+"
        cells = line.split() if separator == r"\s+" else line.split(separator)
        if re.match(r'[\s"]*-?\d', line) and len(cells) > 1:
            return 0, separator, list(COLUMNS)
        fields = [_column_named(cell) for cell in cells]
        if {"user", "movie"} <= set(fields):
            for name in COLUMNS:
                if fields.count(name) != 1:
                    raise RatingsError(f"line {number}: the header must name one {_NAMES[name][-1]} column")
            return number, separator, fields
    return 0, "\t", list(COLUMNS)


def _column_named(cell: str) -> str:
    name = re.sub(r"[^a-z0-9]", "", cell.partition(":")[0].lower())  # RecBole writes `user_id:token`
    return next((column for column, names in _NAMES.items() if name in names), "")


def _table(body: str, separator: str, fields: int, skipped: int) -> pd.DataFrame:
    """Indexed by line number, without the blank lines, and with one spare column for a trailing separator."""
    # A first row of our own fixes the number of columns, which pandas would guess from the file's.
    first_row = (" " if separator == r"\s+" else separator).join("0" * (fields + 1))
    try:
        table = pd.read_csv(
            io.BytesIO(f"{first_row}\n{body}".encode()),
            sep=separator,
            header=None,
            skip_blank_lines=False,
            skipinitialspace=True,
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        if long := re.search(r"in line (\d+)", str(error)):
            raise RatingsError(f"line {int(long[1]) - 1 + skipped}: there are more than {fields} fields") from None
        if quoted := re.search(r"starting at row (\d+)", str(error)):
            raise RatingsError(f"line {int(quoted[1]) + skipped}: a quotation mark is never closed") from None
        raise RatingsError(str(error)) from None
    table.index += skipped
    return table.iloc[1:].dropna(how="all")
