"""Making tensors of any strides ready to be patched chunk by chunk."""

from torch import Tensor

from pulse_swarm.errors import PatchError
from pulse_swarm.sync.journal import Journal
from pulse_swarm.sync.tensors import InMemory, State, as_integers, contiguous_copy, extent, first_names, same_bits


class Staged:
    """The tensors themselves, with contiguous copies standing in for those that are strided or overlap."""

    def __init__(self, state: State) -> None:
        self._state = state
        first = first_names(state)
        awkward = _awkward({name: state[name] for name in first if first[name] == name})
        self.stand_ins = {name: contiguous_copy(tensor) for name, tensor in awkward.items()}
        self.weights = InMemory({name: self.stand_ins.get(first[name], tensor) for name, tensor in state.items()})

    def write_back(self, journal: Journal) -> None:
        """Copies the stand-ins into the tensors."""
        for name, stand_in in self.stand_ins.items():
            journal.write(as_integers(self._state[name]), as_integers(stand_in))
        for name, stand_in in self.stand_ins.items():
            if not same_bits(self._state[name], stand_in):
                raise PatchError(f"tensor {name!r} shares memory with elements that the patch sets otherwise")


def _awkward(state: State) -> dict[str, Tensor]:
    """The tensors that cannot be patched chunk by chunk where they lie: strided ones, and those that overlap."""
    found = {name for name, tensor in state.items() if not tensor.is_contiguous()}
    reached, reached_by = ("", 0), ""  # the device and address up to which earlier tensors go, and which does
    for device, start, name in sorted((str(t.device), t.data_ptr(), name) for name, t in state.items() if t.numel()):
        if (device, start) < reached:
            found |= {name, reached_by}
        reached, reached_by = max((reached, reached_by), ((device, start + extent(state[name])), name))
    return {name: state[name] for name in sorted(found)}
