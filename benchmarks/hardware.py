"""The smallest usual hardware that takes each role, by the nodes' own estimates at the default settings."""

from dataclasses import replace

from pulse_swarm.config.machine import Machine
from pulse_swarm.config.resources import MemoryEstimate
from pulse_swarm.config.settings import Settings
from shapes import Pc, needs_of
from timing import print_table

CARDS, HOSTS = (4, 6, 8, 12, 16, 24, 32, 48, 80), (8, 16, 32, 48, 64, 96, 128, 192, 256)


def smallest(needs: MemoryEstimate, cards: tuple[int, ...] = CARDS) -> str:
    for card in cards:
        for host in HOSTS:
            memory, gpu_memory = Pc(card, host).free
            if not Machine(memory, 2**60, gpu_memory if card else None).shortage(needs):
                return f"{card} + {host}" if card else str(host)
    return "none"


def row(name: str) -> list[str]:
    trainer = needs_of(name, Settings())
    rollout, in_fp32 = replace(trainer, role="rollout"), replace(trainer, bf16=False)
    on_cards = rollout, trainer, in_fp32, replace(trainer, ranks=4)
    return [name, *map(smallest, on_cards), smallest(in_fp32, (0,)), f"{trainer.least_disk / 1e9:.0f}"]


if __name__ == "__main__":
    header = "Model", "Rollout node", "Trainer", "Without BF16", "On 4 cards", "On a CPU", "A trainer's disk"
    print_table(header, map(row, ("0.5B", "1.5B", "3B", "7B")))
