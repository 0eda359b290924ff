"""Loads a table from a file of any supported format, or from the Hugging Face Hub."""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from pulse_swarm.envs.datasets.csv_files import read_csv
from pulse_swarm.envs.datasets.json_files import first_character, read_json
from pulse_swarm.envs.datasets.table import OnProgress, Record, Table, no_progress, read_bytes
from pulse_swarm.errors import UserError

FORMATS = "JSON Lines, JSON, CSV, TSV or Parquet"
BATCH_ROWS = 1024

_CSV, _JSON = (".csv", ".tsv"), (".json", ".jsonl", ".ndjson")
_SUFFIXES = (*_CSV, *_JSON, ".parquet", ".txt", ".xlsx", ".gz")
_CONTAINERS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")  # zip and .xlsx, .xls, gzip


def is_hub_id(data: str, folder: Path) -> bool:
    looks_so = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", data) and not data.lower().endswith(_SUFFIXES)
    return bool(looks_so) and not (folder / data).exists()


def locate(path: str, folder: Path) -> Path:
    return folder / Path(path).expanduser()


def load_table(
    data: str,
    folder: Path,
    known_columns: Collection[str],
    config: str | None,
    split: str,
    progress: OnProgress = no_progress,
) -> Table:
    """Loads a Hugging Face data set, or a file or folder relative to `folder`.

    A file's name or content shows its format. `known_columns` tell a header from a title.
    """
    if is_hub_id(data, folder):
        return _load_data_set(data, config, split, progress)
    if (path := locate(data, folder)).is_dir():
        return _load_data_set(str(path.resolve()), config, split, progress)
    start, suffix = read_bytes(path, f"Give the path of a {FORMATS} file.", 4), path.suffix.lower()
    if start == b"PAR1" or suffix == ".parquet":
        return Table.scan(str(path), lambda: _arrow_records(str(path), _parquet_batches(path)), progress)
    if start.startswith(_CONTAINERS):
        raise UserError(f"{path} is a workbook or an archive. Save or unpack it as {FORMATS}.")
    opening = first_character(path)
    if not opening or suffix in _JSON or (suffix not in _CSV and opening in "[{"):
        return Table.scan(str(path), lambda: read_json(path, known_columns), progress)
    return read_csv(path, known_columns, progress)


def _load_data_set(name: str, config: str | None, split: str, progress: OnProgress) -> Table:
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
    return Table.scan(name, lambda: _arrow_records(name, rows.with_format("arrow").iter(BATCH_ROWS)), progress)


def _parquet_batches(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield from file.iter_batches(BATCH_ROWS, use_threads=False)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a whole Parquet file: {error}") from None


def _arrow_records(source: str, batches: Iterable[Any]) -> Iterator[Record]:
    rows = (row for batch in batches for row in batch.to_pylist())
    return (Record(f"{source}, row", number, row) for number, row in enumerate(rows, start=1))
