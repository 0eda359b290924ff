"""Runs `pulse-swarm demo` with the arguments given, and reports its wall time and peak memory."""

import sys
import time
from collections import Counter
from contextlib import suppress

import psutil

SAMPLE_SECONDS = 0.2


def name_of(process: psutil.Process) -> str:
    arguments = process.cmdline()
    if "--name" in arguments:
        return arguments[arguments.index("--name") + 1]
    return "bootstrap" if "pulse_bootstrap" in arguments else "demo and libp2p daemons"


def main() -> int:
    began = time.monotonic()
    demo = psutil.Popen([sys.executable, "-m", "pulse_swarm", "demo", *sys.argv[1:]])
    peaks, in_all = Counter[str](), 0
    while demo.poll() is None:
        resident = Counter[str]()
        with suppress(psutil.Error):
            family = [demo, *demo.children(recursive=True)]
            for process in family:
                resident[name_of(process)] += process.memory_info().rss
            resident["all at once"] = resident.total()
            if psutil.LINUX and resident["all at once"] > peaks["all at once"]:  # too slow to read every time
                in_all = max(in_all, sum(process.memory_full_info().pss for process in family))
        peaks |= resident
        time.sleep(SAMPLE_SECONDS)

    print(f"\nWall time: {time.monotonic() - began:.0f} s")
    if in_all:
        print(f"Peak memory, with shared pages counted once: {in_all / 1e9:.2f} GB")
    print("Peak resident memory, with shared pages counted in each process:")
    for name, peak in peaks.most_common():
        print(f"  {name:<26}{peak / 1e9:6.2f} GB")
    return int(demo.returncode)


if __name__ == "__main__":
    sys.exit(main())
