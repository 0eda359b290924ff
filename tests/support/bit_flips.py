"""Runs the command that follows, and corrupts its memory on SIGUSR1 as the file in $FAULT_FILE says."""

import gc
import os
import runpy
import signal
import sys
from pathlib import Path


def corrupt(*_):
    import torch

    def the(kind):
        return next(each for each in gc.get_objects() if type(each).__name__ == kind)

    gc.unfreeze()
    match Path(os.environ["FAULT_FILE"]).read_text():
        case "a bit of theta":
            the("PulseLoco").theta.view(torch.int32)[1000] ^= 1 << 22
        case "NaN in theta":
            the("PulseLoco").theta[:] = torch.nan
        case "NaN in the error buffer":
            the("ErrorFeedback").values[0] = torch.nan
        case "a bit of a sampler's weights":
            next(the("Policy").model.parameters()).view(torch.int32).view(-1)[0] ^= 1 << 16


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, corrupt)
    sys.argv = sys.argv[1:]
    runpy.run_path(sys.argv[0], run_name="__main__")
