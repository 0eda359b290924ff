import torch


def same_bits(left, right):
    if (left.dtype, left.shape) != (right.dtype, right.shape):
        return False
    left, right = (t.detach().cpu().clone(memory_format=torch.contiguous_format).reshape(-1) for t in (left, right))
    return left.numel() == 0 or torch.equal(left.view(torch.uint8), right.view(torch.uint8))


def same_state(left, right):
    return left.keys() == right.keys() and all(same_bits(left[name], right[name]) for name in left)


def cloned(state):
    return {name: tensor.clone() for name, tensor in state.items()}


def dense(entries, size):
    return torch.zeros(size, dtype=entries.values.dtype).index_put_((entries.indices,), entries.values)
