"""Turning a draft into a run: its files as blobs, and a manifest signed by the organiser."""

import gc
import tempfile
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from pulse_swarm.atomic import PARTIAL_PREFIX
from pulse_swarm.errors import UserError
from pulse_swarm.events import EventLog
from pulse_swarm.protocol.messages import WEIGHTS_FILE, Manifest
from pulse_swarm.protocol.wire import sign
from pulse_swarm.run.draft import Draft
from pulse_swarm.schema import first_problem
from pulse_swarm.store.blobs import reference_to
from pulse_swarm.store.folder import StateFolder


def found_run(draft: Draft, folder: StateFolder, events: EventLog) -> None:
    """If the folder holds this run already, it only puts back what has been lost."""
    if run := folder.run():
        _resume(draft, run.body, folder, events)
        return
    for note in draft.notes:
        events.warn(note)
    folder.pin(sign(folder.key("organiser"), _store(draft, folder, events)))


def _resume(draft: Draft, pinned: Manifest, folder: StateFolder, events: EventLog) -> None:
    data = draft.data if reference_to(draft.data) == pinned.data else draft.data_without_columns
    code = {name: reference_to(content) for name, content in draft.code.items()}
    drafted = draft.file.settings(), reference_to(data), code, draft.model_name
    if drafted != (pinned.settings, pinned.data, pinned.code_files, pinned.model_name):
        raise UserError(
            f"{draft.path}, its data or its reward code has changed since the run in {folder.path} began, and a run "
            "cannot change. Undo the change to resume, or pass a new --state-dir to start a new run."
        )
    for content in (data, *draft.code.values()):
        folder.blobs.put(content)
    if not all(blob in folder.blobs for blob in pinned.model_files.values()):
        with suppress(UserError):  # then peers have to supply it
            _store(draft, folder, events)


def _store(draft: Draft, folder: StateFolder, events: EventLog) -> Manifest:
    events.working(f"loading {draft.model_name}")
    from safetensors.torch import load_file

    from pulse_swarm.run.staging import stage_model
    from pulse_swarm.sync.hashing import weights_hash

    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=folder.path) as scratch:
        stage_model(draft, Path(scratch))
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
                data=folder.blobs.put(draft.data),
                code_files={name: folder.blobs.put(content) for name, content in draft.code.items()},
                guarded=True,
            )
        except ValidationError as error:
            raise UserError(
                f"{draft.model_name} needs a file that a run cannot carry: {first_problem(error)}"
            ) from None
