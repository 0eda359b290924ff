"""Making random tensors, and comparing tensors bit for bit."""

import torch

DTYPES = [
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.int64, torch.int32, torch.int8, torch.uint8, torch.uint16, torch.complex64, torch.complex128),
]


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


def random_tensor(shape, dtype):
    """Returns a tensor of random bits, so NaN payloads, infinities, denormals and -0.0 all occur."""
    count = torch.Size(shape).numel()
    return torch.randint(0, 256, (count + 1, dtype.itemsize), dtype=torch.uint8).view(dtype)[:count].reshape(shape)


def mutated(tensor, density):
    raw = tensor.reshape(-1).clone(memory_format=torch.contiguous_format)
    if raw.numel():
        octets = raw.view(torch.uint8)
        octets ^= torch.randint_like(octets, 256) * (torch.rand(octets.shape) < density)
    return raw.view(tensor.shape)


def next_version(state, density=0.05):
    return {name: mutated(tensor, density) for name, tensor in state.items()}
