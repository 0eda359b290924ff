"""`pulse-swarm patch`: PULSESync on safetensors files and model folders."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from pulse_swarm.cli.console import Display
from pulse_swarm.cli.options import new_app
from pulse_swarm.cli.process import cleaning_up_on_stop
from pulse_swarm.errors import PatchError, UserError
from pulse_swarm.monitor.events import EventLog

if TYPE_CHECKING:
    from pulse_swarm.sync.files import StartProgress

app = new_app("Make and apply bit-exact patches between checkpoints: safetensors files or model folders.")

Force = Annotated[bool, typer.Option("--force", help="Replace whatever has the output's name.")]


class CodecName(StrEnum):
    """The choices of --codec, spelled out here so that --help does not import torch."""

    compact = "compact"
    fast = "fast"


@app.command()
def make(
    old: Annotated[Path, typer.Argument(metavar="OLD")],
    new: Annotated[Path, typer.Argument(metavar="NEW")],
    out: Annotated[Path, typer.Option("--out", "-o", metavar="PATCH", help="The file to write.")],
    codec: Annotated[CodecName, typer.Option(help="fast is quicker where many weights change.")] = CodecName.compact,
    force: Force = False,
) -> None:
    """Write the patch that turns OLD into NEW."""
    from pulse_swarm.sync import files
    from pulse_swarm.sync.on_disk import OnDisk

    before, after = OnDisk(old), OnDisk(new)
    with _working(f"Cannot make a patch from {old} to {new}") as counter:
        files.make(before, after, out, codec.value, counter, force=force)
    print(f"Wrote {out}: {_describe_size(out.stat().st_size, after.nbytes)}")


@app.command()
def apply(
    base: Annotated[Path, typer.Argument(metavar="BASE")],
    patch: Annotated[Path, typer.Argument(metavar="PATCH")],
    out: Annotated[Path, typer.Option("--out", "-o", metavar="OUT", help="A file, or a folder if BASE is one.")],
    force: Force = False,
) -> None:
    """Write BASE with PATCH applied, and check the hash of the result."""
    from pulse_swarm.sync import files
    from pulse_swarm.sync.on_disk import OnDisk

    weights = OnDisk(base)
    with _working(f"Cannot apply {patch} to {base}") as counter:
        applied = files.apply(weights, patch, out, counter, force=force)
    outcome = f"Wrote {out}" if applied.is_written else f"{out} has the result already"
    print(f"{outcome}. Its weights hash is {applied.weights_hash}")


@app.command()
def info(patch: Annotated[Path, typer.Argument(metavar="PATCH")]) -> None:
    """Check a patch's checksum, and describe it."""
    from pulse_swarm.sync import files
    from pulse_swarm.sync.patch import VERSION

    with _working(f"Cannot read {patch}"), files.open_patch(patch) as opened:
        directory, weights_bytes = opened.directory, opened.weights_bytes
    print(f"format:  version {VERSION}, {directory.codec} codec")
    print(f"base:    {opened.base_hash}")
    print(f"result:  {opened.result_hash}")
    print(f"tensors: {sum(group.size for group in directory.tensors)}")
    print(f"chunks:  {sum(map(bool, directory.blocks))} of {len(directory.blocks)} change")
    print(f"size:    {_describe_size(opened.size, weights_bytes)}")


@app.command("hash")
def hash_checkpoint(checkpoint: Annotated[Path, typer.Argument(metavar="CHECKPOINT")]) -> None:
    """Print a checkpoint's weights hash. It does not depend on how the tensors are spread over files."""
    from pulse_swarm.sync.hashing import hash_chunks
    from pulse_swarm.sync.on_disk import OnDisk

    weights = OnDisk(checkpoint)
    with _working(f"Cannot hash {checkpoint}") as counter:
        weights_hash = hash_chunks(weights, advance=counter("hashing", weights.nbytes))
    print(weights_hash)


@contextmanager
def _working(failure: str) -> Iterator["StartProgress"]:
    """Shows progress on stderr, so that stdout can be piped, and turns a `PatchError` into a `UserError`."""
    display, events = Display(stderr=True), EventLog(None)
    events.subscribe(lambda event: display.show_activity("", event))
    try:
        with cleaning_up_on_stop(), display.live():
            yield events.counter
    except PatchError as error:
        raise UserError(f"{failure}: {error}.") from None


def _describe_size(patch_bytes: int, weights_bytes: int) -> str:
    ratio = f" ({weights_bytes / patch_bytes:,.1f}x smaller)" if weights_bytes > patch_bytes else ""
    return f"{patch_bytes:,} bytes for {decimal(weights_bytes)} of weights{ratio}"
