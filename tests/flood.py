"""Strangers on loopback flood a run's own bootstrap with all that they can. Prints its memory, and the run's pace."""

import asyncio
import random
import tempfile
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import psutil

from pulse_swarm.net.frames import write_frame
from pulse_swarm.net.remedies import LINK_ERRORS
from pulse_swarm.protocol import methods
from pulse_swarm.protocol.limits import MAX_STREAMS
from pulse_swarm.protocol.wire import encode
from pulse_swarm.run.tiny import write_tiny_model
from pulse_swarm.store.blobs import CHUNK_BYTES
from support.hostile import puppet_among, running
from support.processes import ENDLESS, Swarm

STRANGERS = 12
PHASE_SECONDS = 20
PHASES = 2
HOLD_SECONDS = 2


async def pester(puppet, bootstrap, model):
    """Asks for large replies and never reads them, and sends what is costly to parse."""
    payloads = {
        methods.BLOB_CHUNK: encode(methods.ChunkRequest(blob=model, chunk=0)),
        methods.GREET: b"\xdc\x3f\x00" + b"\x80" * 0x3F00,
    }
    while True:
        async with AsyncExitStack() as streams:
            for method, payload in [*payloads.items()] * (MAX_STREAMS + 8):
                with suppress(*LINK_ERRORS):
                    _, _, writer = await streams.enter_async_context(puppet.raw_stream(bootstrap.peer_id, method))
                    writer.transport.pause_reading()
                    await write_frame(writer, payload)
            await asyncio.sleep(HOLD_SECONDS)


async def watch(name, bootstrap, trainer):
    family, peaks = [psutil.Process(bootstrap.popen.pid), bootstrap.daemon], [0, 0]
    first, rejected = trainer.events("synced")[-1]["round"], bootstrap.state()["rejected"]
    end = time.monotonic() + PHASE_SECONDS
    while time.monotonic() < end:
        peaks = [max(peak, process.memory_info().rss) for peak, process in zip(peaks, family, strict=True)]
        await asyncio.sleep(0.1)
    state, last = bootstrap.state(), trainer.events("synced")[-1]["round"]
    gained = last - first, last - state["round"], state["rejected"] - rejected
    print("|", " | ".join(map(str, [name, *(peak // 10**6 for peak in peaks), *gained])), "|", flush=True)


async def flood(swarm):
    swarm.write_run(open=False, rounds=ENDLESS)
    bootstrap = swarm.bootstrap()
    trainer = swarm.node("trainer-1", bootstrap.address, "--invite", bootstrap.invite)
    trainer.reach(10)
    print(f"| {PHASE_SECONDS} s | Peak MB | Its daemon's | The trainer's rounds | Rounds behind | Rejected |")
    await watch("Before", bootstrap, trainer)
    async with AsyncExitStack() as strangers:
        for puppet in [await strangers.enter_async_context(puppet_among(bootstrap)) for _ in range(STRANGERS)]:
            await strangers.enter_async_context(
                running(pester(puppet, bootstrap, puppet.run.body.model_files["chat_template.jinja"]))
            )
        for number in range(PHASES):
            await watch(f"Flood {number + 1}", bootstrap, trainer)
    for number in range(PHASES):
        await watch(f"After {number + 1}", bootstrap, trainer)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, Swarm(Path(scratch), Path(scratch, "model")) as swarm:
        write_tiny_model(Path(scratch, "model"))
        comment = "{#" + random.randbytes(CHUNK_BYTES // 2).hex() + "#}"  # gives the tiny model a file of a whole chunk
        Path(scratch, "model", "chat_template.jinja").write_text(comment + "{{ messages[-1].content }}")
        asyncio.run(flood(swarm))
