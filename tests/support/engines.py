import time

from pulse_node.engine import Engine
from pulse_node.learning import Learning


def engine_of(folder, clock=time.monotonic):
    """A trainer's engine at round 0 of the folder's run."""
    run = folder.run()
    learning = Learning(run.body, folder, folder.model_folder(run.body), "cpu", lambda: None)
    return Engine(folder.key(), run, folder, learning, clock)
