import time

from pulse_node.parts import Loader
from pulse_node.trainer_state import TrainerState
from pulse_swarm.envs.environment import Share
from pulse_swarm.envs.open_groups import OpenGroup, Source
from pulse_swarm.inference.engine import generate


def trainer_in(folder, clock=time.monotonic):
    """A real trainer's state at round 0 of the folder's run."""
    run = folder.run()
    parts = Loader().load_trainer(run.body, folder, folder.model_folder(run.body))
    return TrainerState(folder.key(), run, folder, parts, clock)


def sampled_batch(trainer, seed=0, engine=None):
    environment = trainer.parts.environment
    job = environment.training_job(rows := environment.draw(Share(0, 1), 0), seed)
    if engine:
        return environment.reward(rows, job, generate(engine, job))
    trainer.sample([group := OpenGroup(job)], Source())
    return environment.reward(rows, job, group.completions)


def hashes_of(trainer):
    return trainer.parts.outer.weights_hash(), trainer.parts.outer.state_hash()
