"""Turning a draft into a run: its files as blobs, and a manifest signed by the organiser."""

import gc
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from pulse_swarm.atomic import PARTIAL_PREFIX
from pulse_swarm.config.draft import Draft, model_name, read_code
from pulse_swarm.config.run_file import RunFile
from pulse_swarm.errors import UserError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.protocol.messages import WEIGHTS_FILE, BlobRef, Manifest
from pulse_swarm.protocol.wire import sign
from pulse_swarm.schema import first_problem
from pulse_swarm.store.blobs import index_of, reference, reference_to
from pulse_swarm.store.folder import StateFolder

# Raised whenever a file comes to be read as other rows than before. A folder notes the number that its run began with.
DATA_READER = "2"


def create_or_resume_run(path: Path, folder: StateFolder, events: EventLog) -> None:
    """Begins the run that the file at `path` describes. If the folder holds it already, puts back what was lost."""
    file = RunFile.load(path)
    if run := folder.run():
        _resume(file.keeping_defaults_of(run.body.settings), path, run.body, folder, events)
        return
    draft = Draft.of(file, path, events.working)
    for note in draft.notes:
        events.warn(note)
    manifest = _store(draft, folder, events)
    folder.set_note("data-reader", DATA_READER)
    folder.pin(sign(folder.key("organiser"), manifest))


def _resume(file: RunFile, path: Path, pinned: Manifest, folder: StateFolder, events: EventLog) -> None:
    changed = UserError(
        f"{path}, its data or its reward code has changed since the run in {folder.path} began, and a run "
        "cannot change. Undo the change to resume, or pass a new --state-dir to start a new run."
    )
    code = read_code(file, path.parent)
    drafted = file.settings(), {name: reference_to(content) for name, content in code.items()}, model_name(file, path)
    if drafted != (pinned.settings, pinned.code_files, pinned.model_name):
        raise changed
    for content in code.values():
        folder.blobs.put(content)

    draft = None
    try:
        draft = Draft.of(file, path, events.working)
        if reference(index_of(draft.rows.content()), draft.rows.size_bytes) != pinned.data:
            raise changed
        if pinned.data not in folder.blobs:
            _store_rows(draft, folder)
    except UserError as error:
        if folder.note("data-reader") == DATA_READER:
            raise
        cause = "it gives other rows now" if error is changed else str(error)
        events.warn(f"The run goes on with the rows that it began with. Another release read {file.data} then: {cause}")
    if draft and not all(blob in folder.blobs for blob in pinned.model_files.values()):
        with suppress(UserError):  # then peers have to supply it
            _store(draft, folder, events)


def _store_rows(draft: Draft, folder: StateFolder) -> BlobRef:
    return folder.blobs.put_written(lambda blob: shutil.copyfileobj(draft.rows.content(), blob))


def _store(draft: Draft, folder: StateFolder, events: EventLog) -> Manifest:
    events.working(f"loading {draft.model_name}")
    from safetensors.torch import load_file

    from pulse_swarm.config.staging import stage_model
    from pulse_swarm.sync.hashing import weights_hash

    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=folder.path) as scratch:
        stage_model(draft, Path(scratch), events.working)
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
                data=_store_rows(draft, folder),
                code_files={name: folder.blobs.put(content) for name, content in draft.code.items()},
            )
        except ValidationError as error:
            raise UserError(
                f"{draft.model_name} needs a file that a run cannot carry: {first_problem(error)}"
            ) from None
