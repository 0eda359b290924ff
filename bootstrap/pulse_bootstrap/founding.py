"""Turning a run file into a run: the model and data as blobs, and a manifest signed by the organiser."""

import gc
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from pulse_swarm.errors import UserError
from pulse_swarm.events import EventLog
from pulse_swarm.protocol.messages import WEIGHTS_FILE, BlobRef, Manifest
from pulse_swarm.protocol.wire import sign
from pulse_swarm.run.data import format_rows, read_rows, split_rows
from pulse_swarm.run.runfile import RunFile
from pulse_swarm.schema import first_problem
from pulse_swarm.store.atomic import PARTIAL_PREFIX
from pulse_swarm.store.folder import StateFolder


@dataclass(frozen=True)
class Draft:
    """A run file and its data, read and checked. That takes no time, unlike loading the model."""

    path: Path
    file: RunFile
    data: bytes

    @classmethod
    def read(cls, path: Path) -> Self:
        file = RunFile.load(path)
        rows = read_rows(path.parent / Path(file.data).expanduser())
        split_rows(rows, file.task.held_out, file.seed)
        return cls(path, file, format_rows(rows).encode())

    @property
    def model_folder(self) -> Path | None:
        folder = self.path.parent / Path(self.file.model).expanduser()
        return folder if folder.is_dir() else None

    @property
    def model_name(self) -> str:
        """For all to see, so a folder goes by its last part only."""
        name = self.model_folder.resolve().name if self.model_folder else self.file.model
        return f"{name}@{self.file.revision}"[:200] if self.file.revision else name[:200]


def found_run(draft: Draft, folder: StateFolder, events: EventLog) -> None:
    """If the folder holds this run already, it only puts back what has been lost."""
    data = folder.blobs.put(draft.data)
    if run := folder.run():
        pinned = run.body
        if (pinned.settings, pinned.data, pinned.model_name) != (draft.file.settings(), data, draft.model_name):
            raise UserError(
                f"{draft.path} or its data has changed since the run in {folder.path} began, and a run cannot change. "
                "Undo the change to resume, or pass a new --state-dir to start a new run."
            )
        if not all(blob in folder.blobs for blob in pinned.model_files.values()):
            with suppress(UserError):  # then peers have to supply it
                _store_model(draft, data, folder, events)
        return
    manifest = _store_model(draft, data, folder, events)
    folder.pin(sign(folder.key("organiser"), manifest))


def _store_model(draft: Draft, data: BlobRef, folder: StateFolder, events: EventLog) -> Manifest:
    events.working(f"loading {draft.model_name}")
    from safetensors.torch import load_file

    from pulse_swarm.run.model import write_base_model
    from pulse_swarm.sync.hashing import weights_hash

    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=folder.path) as scratch:
        write_base_model(str(draft.model_folder or draft.file.model), draft.file.revision, Path(scratch))
        gc.collect()  # the model has reference cycles, and the collector is still off
        weights = load_file(Path(scratch, WEIGHTS_FILE))
        files = {path.name: folder.blobs.put_file(path) for path in sorted(Path(scratch).iterdir()) if path.is_file()}
        try:
            return Manifest(
                settings=draft.file.settings(),
                model_name=draft.model_name,
                model_files=files,
                parameters=sum(tensor.numel() for tensor in weights.values()),
                weights_hash=weights_hash(weights),
                data=data,
                guarded=True,
            )
        except ValidationError as error:
            raise UserError(
                f"{draft.model_name} needs a file that a run cannot carry: {first_problem(error)}"
            ) from None
