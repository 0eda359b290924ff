"""Reading a table from a file of any supported format, or from the Hugging Face Hub."""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from pulse_swarm.envs.datasets.delimited import read_delimited
from pulse_swarm.envs.datasets.objects import first_character, read_objects
from pulse_swarm.envs.datasets.table import Progress, Record, Table, no_progress
from pulse_swarm.envs.datasets.text import read_file
from pulse_swarm.errors import UserError

FORMATS = "JSON Lines, JSON, CSV, TSV or Parquet"
BATCH_ROWS = 1024

_DELIMITED, _JSON = (".csv", ".tsv"), (".json", ".jsonl", ".ndjson")
_SUFFIXES = (*_DELIMITED, *_JSON, ".parquet", ".txt", ".xlsx", ".gz")
_CONTAINERS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")  # zip and .xlsx, .xls, gzip


def is_hub_id(data: str, folder: Path) -> bool:
    looks_so = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", data) and not data.lower().endswith(_SUFFIXES)
    return bool(looks_so) and not (folder / data).exists()


def read_table(path: Path, known_columns: Collection[str], progress: Progress = no_progress) -> Table:
    """Reads a file in the format that its name or its content shows. `known_columns` tell a header from a title."""
    start, suffix = read_file(path, f"Give the path of a {FORMATS} file.", 4), path.suffix.lower()
    if start == b"PAR1" or suffix == ".parquet":
        return Table.scan(str(path), lambda: _numbered(str(path), _parquet_batches(path)), progress)
    if start.startswith(_CONTAINERS):
        raise UserError(f"{path} is a workbook or an archive. Save or unpack it as {FORMATS}.")
    opening = first_character(path)
    if not opening or suffix in _JSON or (suffix not in _DELIMITED and opening in "[{"):
        return Table.scan(str(path), lambda: read_objects(path, known_columns), progress)
    return read_delimited(path, known_columns, progress)


def read_data_set(name: str, config: str | None, split: str, progress: Progress = no_progress) -> Table:
    """Reads a data set of the Hub, or a folder that is laid out like one there."""
    try:
        import datasets
    except ImportError:
        raise UserError(
            f"{name!r} is not a file. For a Hugging Face data set, run this in your clone: pip install '.[hub]'"
        ) from None
    datasets.disable_progress_bars()
    try:
        rows = datasets.load_dataset(name, config, split=split)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise UserError(
            f"{name!r} is not a file, and cannot be loaded as a Hugging Face data set: {' '.join(str(error).split())}\n"
            "A data set with several parts needs dataset_config or dataset_train_split."
        ) from None
    return Table.scan(name, lambda: _numbered(name, rows.with_format("arrow").iter(BATCH_ROWS)), progress)


def _parquet_batches(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield from file.iter_batches(BATCH_ROWS, use_threads=False)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a whole Parquet file: {error}") from None


def _numbered(source: str, batches: Iterable[Any]) -> Iterator[Record]:
    """Yields the rows of Arrow batches as records."""
    rows = (row for batch in batches for row in batch.to_pylist())
    return (Record(f"{source}, row", number, row) for number, row in enumerate(rows, start=1))
