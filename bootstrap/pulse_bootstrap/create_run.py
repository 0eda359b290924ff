"""Turning a draft into a run: its files as blobs, and a manifest signed by the organiser."""

import gc
import shlex
import tempfile
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from pulse_swarm.atomic import PARTIAL_PREFIX
from pulse_swarm.config.draft import Draft
from pulse_swarm.config.edits import Edits, describe
from pulse_swarm.config.run_file import RunFile
from pulse_swarm.errors import UserError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.protocol.manifest import WEIGHTS_FILE, Manifest
from pulse_swarm.protocol.orders import OrderLog
from pulse_swarm.protocol.wire import sign
from pulse_swarm.schema import first_problem
from pulse_swarm.store.folder import StateFolder


def create_or_resume_run(path: Path, folder: StateFolder, events: EventLog) -> None:
    """Begins the run that the file at `path` describes. If the folder holds it already, puts back what was lost."""
    file = RunFile.load(path)
    if run := folder.run():
        present = OrderLog(run, [*folder.orders(run), *folder.outbox()]).manifest
        _resume(file.keeping_defaults_of(run.body.settings), path, present, folder, events)
    else:
        draft = Draft.of(file, path, events.working)
        for note in draft.notes:
            events.warn(note)
        folder.pin(sign(folder.key("organiser"), _store(draft, folder, events)))
    folder.note_run_file(path)


def _resume(file: RunFile, path: Path, present: Manifest, folder: StateFolder, events: EventLog) -> None:
    """Says how the files differ from the run, which goes on under its present config, and puts back what was lost."""
    if file.private > present.settings.private or file.open < present.settings.open:
        raise UserError(
            f"{path} lets fewer people in than the run in {folder.path} does, and a run cannot change `open` or "
            "`private`. Undo that to resume, or pass a new --state-dir to start a new run."
        )
    try:
        edits = Edits(Draft.of(file, path, events.working), present, folder.blobs)
    except UserError as error:
        events.warn(f"the run goes on with the settings, rows and code that it has. Its files now fail: {error}")
        return
    edits.store_files(only=present.trainer_files)
    if fixed := [describe(change) for change in edits.changes if change.why_fixed]:
        events.warn(
            f"the run goes on as it was. {path} differs in what a run cannot change: {'; '.join(fixed)}. "
            "For a new run, pass a new --state-dir"
        )
    if others := [describe(change) for change in edits.changes if not change.why_fixed]:
        command = shlex.join(["pulse-swarm", "amend", "--state-dir", str(folder.path)])
        events.warn(f"the run goes on as it was. Its files differ in {'; '.join(others)}. To apply that: {command}")
    if not fixed and not all(blob in folder.blobs for blob in present.model_files.values()):
        with suppress(UserError):  # then peers have to supply it
            _store(edits.draft, folder, events)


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
                data=folder.blobs.put_stream(draft.rows.content()),
                has_own_held_out=draft.file.has_own_held_out,
                code_files={name: folder.blobs.put(content) for name, content in draft.code.items()},
            )
        except ValidationError as error:
            raise UserError(
                f"{draft.model_name} needs a file that a run cannot carry: {first_problem(error)}"
            ) from None
