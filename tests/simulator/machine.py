"""A simulated process's disk and compute thread."""

import io
from collections import deque
from pathlib import Path

from pulse_swarm.errors import DamageError
from pulse_swarm.store.blobs import reference_to
from pulse_swarm.store.folder import StateFolder
from support.runs import identity


class MemoryFolder(StateFolder):
    """A state folder in `files`, which outlives the process. `on_write` comes before each change, and may kill it."""

    path = Path("memory")
    samples_file = None
    checkpoint_file = Path("/nowhere/checkpoint")

    def __init__(self, files, identity, on_write):
        self.files, self._identity, self._on_write = files, identity, on_write
        self.damage, self._unreadable_orders = deque(), set()
        self.blobs = MemoryBlobs(self)

    def unplug(self):
        """Redirects the process's writes to a copy that nobody will read."""
        self.files = dict(self.files)
        self._on_write = lambda name, content: None

    def key(self, name="identity"):
        return self._identity if name == "identity" else identity(name)

    def has_key(self, name):
        return True

    def model_folder(self, manifest):
        return self.path

    def bytes_besides_blobs(self):
        return 0

    def write(self, name, content):
        """Stores a file, or deletes it if `content` is None."""
        self._on_write(name, content)
        self.files.pop(name, None) if content is None else self.files.update({name: content})

    def names_in(self, folder):
        return [name.removeprefix(folder) for name in self.files if name.startswith(folder)]

    def _load(self, name):
        return self.files.get(name)

    def _store(self, name, content):
        self.write(name, content)

    def _delete(self, name):
        if name in self.files:
            self.write(name, None)

    def _names_in(self, folder):
        return self.names_in(f"{folder}/")


class MemoryBlobs:
    """A blob store in memory, for blobs of one chunk."""

    def __init__(self, folder):
        self._folder = folder

    def __contains__(self, blob):
        return f"blobs/{blob.hash}" in self._folder.files

    def put(self, content):
        blob = reference_to(content)
        if blob not in self:
            self._folder.write(f"blobs/{blob.hash}", content)
        return blob

    def put_written(self, write):
        write(file := io.BytesIO())
        return self.put(file.getvalue())

    def read(self, blob):
        if blob not in self:
            raise DamageError("that blob is not here")
        return self._folder.files[f"blobs/{blob.hash}"]

    mapped = read

    def has_chunk(self, blob, number):
        return blob in self

    def chunk(self, blob, number):
        return self.read(blob)

    def sizes(self):
        return {name: len(self._folder.files[f"blobs/{name}"]) for name in self._folder.names_in("blobs/")}

    def delete(self, name):
        self._folder.write(f"blobs/{name}", None)


class SimulatedComputeThread:
    """Runs jobs one by one in simulated time. A job that has started runs on even if its caller is cancelled."""

    def __init__(self, loop, seconds_for):
        self._loop, self._seconds_for = loop, seconds_for
        self._jobs = deque()

    async def run(self, job, *arguments, trims=True):
        done = self._loop.create_future()
        self._jobs.append((done, job, arguments))
        if len(self._jobs) == 1:
            self._start_next()
        return await done

    def raise_if_cancelled(self):
        pass

    def stop_long_jobs(self):
        pass

    def _start_next(self):
        while self._jobs and self._jobs[0][0].cancelled():
            self._jobs.popleft()
        if self._jobs:
            _, job, arguments = self._jobs[0]
            self._loop.call_later(self._seconds_for(job.__name__.strip("_"), arguments), self._finish)

    def _finish(self):
        done, job, arguments = self._jobs[0]
        try:
            result = job(*arguments)
        except Exception as error:
            if not done.cancelled():
                done.set_exception(error)
        else:
            if not done.cancelled():
                done.set_result(result)
        self._jobs.popleft()
        self._start_next()
