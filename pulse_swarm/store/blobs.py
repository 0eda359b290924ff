"""Content-addressed files. A blob's hash covers the hashes of its chunks, so each chunk can be checked by itself."""

import io
import os
import shutil
from collections.abc import Collection
from contextlib import AbstractContextManager
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from blake3 import blake3

from pulse_swarm.protocol.messages import BlobRef
from pulse_swarm.store.atomic import PARTIAL_PREFIX, staged_file, write_file

CHUNK_BYTES = 1 << 20
DIGEST_BYTES = 32
CACHED_INDEXES = 256

_CONTEXT = "pulse-swarm blob v1"


def index_of(content: BinaryIO) -> bytes:
    """The BLAKE3 hashes of the chunks, end to end."""
    return b"".join(blake3(chunk).digest() for chunk in iter(lambda: content.read(CHUNK_BYTES), b""))


def reference(index: bytes, size: int) -> BlobRef:
    return BlobRef(hash=blake3(size.to_bytes(8, "little") + index, derive_key_context=_CONTEXT).hexdigest(), size=size)


class Blobs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.index = lru_cache(CACHED_INDEXES)(self._index)

    def __contains__(self, blob: BlobRef) -> bool:
        return self.path(blob).exists()

    def path(self, blob: BlobRef) -> Path:
        return self._folder / blob.hash

    def put(self, content: bytes) -> BlobRef:
        blob = reference(index_of(io.BytesIO(content)), len(content))
        if blob not in self:
            write_file(self.path(blob), content)
        return blob

    def put_file(self, source: Path) -> BlobRef:
        with source.open("rb") as content:
            blob = reference(index_of(content), source.stat().st_size)
        with self.receive(blob) as staged:
            shutil.copyfile(source, staged)
        return blob

    def receive(self, blob: BlobRef) -> AbstractContextManager[Path]:
        """The caller vouches for what it writes."""
        return staged_file(self.path(blob))

    def read(self, blob: BlobRef) -> bytes:
        return self.path(blob).read_bytes()

    def chunk(self, blob: BlobRef, number: int) -> bytes:
        with self.path(blob).open("rb") as content:
            return os.pread(content.fileno(), CHUNK_BYTES, min(number * CHUNK_BYTES, blob.size))

    def keep_only(self, wanted: Collection[BlobRef]) -> None:
        names = {blob.hash for blob in wanted}
        for path in self._folder.iterdir():
            if path.name not in names and not path.name.startswith(PARTIAL_PREFIX):
                path.unlink()

    def _index(self, blob: BlobRef) -> bytes:
        with self.path(blob).open("rb") as content:
            return index_of(content)
