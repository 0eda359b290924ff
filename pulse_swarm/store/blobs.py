"""Content-addressed files. A blob's hash covers the hashes of its chunks, so each chunk can be checked by itself."""

import io
import mmap
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from math import inf
from pathlib import Path
from typing import IO, Any, cast

from blake3 import blake3

from pulse_swarm.atomic import PARTIAL_PREFIX, sync_and_rename, write_file
from pulse_swarm.errors import DamageError, DiskLimitError
from pulse_swarm.protocol.manifest import BlobRef

CHUNK_BYTES = 1 << 20
DIGEST_BYTES = 32
CACHED_INDEXES = 256

_CONTEXT = "pulse-swarm blob v1"
_ARRIVING = ".part"


def index_of(content: IO[bytes]) -> bytes:
    """Returns a blob's index: the BLAKE3 hashes of its chunks, end to end."""
    return b"".join(blake3(chunk).digest() for chunk in iter(lambda: content.read(CHUNK_BYTES), b""))


def reference(index: bytes, size: int) -> BlobRef:
    return BlobRef(hash=blake3(size.to_bytes(8, "little") + index, derive_key_context=_CONTEXT).hexdigest(), size=size)


def reference_to(content: bytes) -> BlobRef:
    return reference(index_of(io.BytesIO(content)), len(content))


def chunks_in(blob: BlobRef) -> int:
    return -(-blob.size // CHUNK_BYTES)


def is_index(blob: BlobRef, data: bytes) -> bool:
    """Whether `data` is the blob's index. Whoever named the blob may have hashed one of the wrong length."""
    return len(data) == chunks_in(blob) * DIGEST_BYTES and reference(data, blob.size) == blob


def is_chunk(index: bytes, number: int, data: bytes) -> bool:
    return blake3(data).digest() == index[number * DIGEST_BYTES : (number + 1) * DIGEST_BYTES]


class _Bounded(io.BufferedRandom):
    def __init__(self, raw: io.FileIO, room: float) -> None:
        super().__init__(raw)
        self._room = room

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._room:
            raise DiskLimitError
        return super().write(data)


class Arrival:
    """A blob that is being downloaded. Its chunks are kept when the download or the process ends early."""

    def __init__(self, path: Path, blob: BlobRef, index: bytes) -> None:
        self.index = index
        self.size = blob.size
        self.path = path.with_suffix(_ARRIVING)
        self._target = path
        self.path.touch(0o600)
        os.truncate(self.path, min(blob.size, self.path.stat().st_size))
        with self.path.open("rb") as earlier:
            numbers = range(chunks_in(blob))
            self.missing = {number for number in numbers if not is_chunk(index, number, earlier.read(CHUNK_BYTES))}

    def write(self, number: int, data: bytes) -> None:
        """Stores a chunk that the caller has checked."""
        with self.path.open("rb+") as file:
            file.seek(number * CHUNK_BYTES)
            file.write(data)
        self.missing.remove(number)

    def finish(self) -> None:
        sync_and_rename(self.path, self._target)


class Blobs:
    """The blob store. Every read is checked: a damaged blob is deleted and reported, and `DamageError` is raised."""

    def __init__(
        self, folder: Path, on_damage: Callable[[str], None] = lambda _: None, room: Callable[[], float] = lambda: inf
    ) -> None:
        self.arriving: dict[str, Arrival] = {}
        """Downloads under way, by hash. Their chunks are served on as they come."""
        self._folder = folder
        self._on_damage = on_damage
        self._room = room  # how many more bytes may be stored
        self._checked_index = lru_cache(CACHED_INDEXES)(self._check)

    def __contains__(self, blob: BlobRef) -> bool:
        return self.path(blob).exists()

    def path(self, blob: BlobRef) -> Path:
        return self._folder / blob.hash

    def require_room(self, size: int) -> None:
        if size > self._room():
            raise DiskLimitError

    def put(self, content: bytes) -> BlobRef:
        if (blob := reference_to(content)) not in self:
            self.require_room(blob.size)
            write_file(self.path(blob), content)
        return blob

    def put_file(self, source: Path) -> BlobRef:
        with source.open("rb") as content:
            return self.put_stream(content)

    def put_stream(self, content: IO[bytes]) -> BlobRef:
        return self.put_written(lambda file: shutil.copyfileobj(content, file))

    def put_written(self, write: Callable[[IO[bytes]], object]) -> BlobRef:
        """Stores what `write` writes to a file, for a blob that is too large to hold in memory."""
        with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=self._folder) as scratch:
            staged = Path(scratch, "blob")
            staged.touch(0o600)
            with _Bounded(io.FileIO(staged, "r+"), self._room()) as file:
                write(file)
                size = file.tell()
                file.seek(0)
                blob = reference(index_of(file), size)
            sync_and_rename(staged, self.path(blob))
        return blob

    def read(self, blob: BlobRef) -> bytes:
        with self._open(blob.hash) as file:
            content = file.read()
        if reference_to(content).hash != blob.hash:
            raise self._drop(blob.hash)
        return content

    def mapped(self, blob: BlobRef) -> bytes:
        """Checks a blob and maps it from its file, for one that is too large to hold in memory."""
        self._check(blob.hash)
        with self._open(blob.hash) as file:
            return cast(bytes, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)) if file.read(1) else b""

    def has_chunk(self, blob: BlobRef, number: int | None) -> bool:
        """Whether a chunk can be served. None stands for the index."""
        arrival = self.arriving.get(blob.hash)
        return number not in arrival.missing if arrival else blob in self

    def index(self, blob: BlobRef) -> bytes:
        arrival = self.arriving.get(blob.hash)
        return arrival.index if arrival else self._checked_index(blob.hash)

    def chunk(self, blob: BlobRef, number: int) -> bytes:
        index = self.index(blob)
        if number * DIGEST_BYTES >= len(index):
            return b""
        with self._open(blob.hash, _ARRIVING) as file:
            data = os.pread(file.fileno(), CHUNK_BYTES, number * CHUNK_BYTES)
        if not is_chunk(index, number, data):
            raise self._drop(blob.hash)
        return data

    def sizes(self) -> dict[str, int]:
        """Returns the sizes, by file name, of the blobs and of what is left of downloads that were given up."""
        sizes = {}
        for entry in os.scandir(self._folder):
            if not entry.name.startswith(PARTIAL_PREFIX) and entry.name.removesuffix(_ARRIVING) not in self.arriving:
                with suppress(FileNotFoundError):
                    sizes[entry.name] = entry.stat().st_size
        return sizes

    def total_bytes(self) -> int:
        return sum(self.sizes().values()) + sum(arrival.size for arrival in list(self.arriving.values()))

    def delete(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)

    def scrub(self) -> None:
        for name in self.sizes():
            if not name.endswith(_ARRIVING):
                with suppress(DamageError):
                    self._check(name)

    def _check(self, name: str) -> bytes:
        with self._open(name) as file:
            index, size = index_of(file), file.tell()
        if reference(index, size).hash != name:
            raise self._drop(name)
        return index

    def _open(self, name: str, or_suffix: str = "") -> IO[bytes]:
        for suffix in ("", or_suffix, ""):  # a download may finish between the first two
            with suppress(FileNotFoundError):
                return (self._folder / (name + suffix)).open("rb")
        raise DamageError(f"blob {name[:12]} is not here")

    def _drop(self, name: str) -> DamageError:
        self._on_damage(f"blobs/{name}")  # first, so that no other thread finds it gone and unreported
        self.delete(name)
        return DamageError(f"blob {name[:12]} is damaged")
