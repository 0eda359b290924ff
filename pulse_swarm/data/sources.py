"""Reading a table from a file of any supported format, or from the Hugging Face Hub."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from pulse_swarm.data.delimited import read_delimited
from pulse_swarm.data.objects import read_objects
from pulse_swarm.data.table import Record, Table
from pulse_swarm.data.text import decode_text, read_file
from pulse_swarm.errors import UserError

FORMATS = "JSON Lines, JSON, CSV, TSV or Parquet"

_DELIMITED, _JSON = (".csv", ".tsv"), (".json", ".jsonl", ".ndjson")
_SUFFIXES = (*_DELIMITED, *_JSON, ".parquet", ".txt", ".xlsx", ".gz")
_CONTAINERS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")  # zip and .xlsx, .xls, gzip


def is_hub_id(data: str, folder: Path) -> bool:
    looks_so = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", data) and not data.lower().endswith(_SUFFIXES)
    return bool(looks_so) and not (folder / data).exists()


def read_table(path: Path, known_columns: Collection[str]) -> Table:
    """`known_columns` tell a header from a title above it."""
    content, source, suffix = read_file(path, f"Give the path of a {FORMATS} file."), str(path), path.suffix.lower()
    if content.startswith(b"PAR1") or suffix == ".parquet":
        return _read_parquet(content, source)
    if content.startswith(_CONTAINERS):
        raise UserError(f"{source} is a workbook or an archive. Save or unpack it as {FORMATS}.")
    text = decode_text(content, source)
    if suffix in _JSON or (suffix not in _DELIMITED and text.lstrip().startswith(("[", "{"))):
        return read_objects(text, source)
    return read_delimited(text, source, known_columns)


def read_data_set(name: str, config: str | None, split: str) -> Table:
    """Of the Hub, or a folder that is laid out like one there."""
    try:
        import datasets
    except ImportError:
        raise UserError(
            f"{name!r} is not a file. For a Hugging Face data set, run this in your clone: pip install '.[hub]'"
        ) from None
    datasets.disable_progress_bars()
    try:
        return _numbered(name, datasets.load_dataset(name, config, split=split).to_list())
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise UserError(
            f"{name!r} is not a file, and cannot be loaded as a Hugging Face data set: {' '.join(str(error).split())}\n"
            "A data set with several parts needs dataset_config or dataset_train_split."
        ) from None


def _read_parquet(content: bytes, source: str) -> Table:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content)).read(use_threads=False)
        return _numbered(source, table.to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{source} is not a whole Parquet file: {error}") from None


def _numbered(source: str, rows: Iterable[dict[str, Any]]) -> Table:
    return Table(source, [Record(f"{source}, row {number}", row) for number, row in enumerate(rows, start=1)])
