import pytest
import torch

from pulse_kernels.inference import cpu_linear
from pulse_swarm.model.linear import MAX_ROWS, use_decode_products


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("shape", [(0,), (), (3, 1), (1, 8), (3, 5), (MAX_ROWS + 1,)])
@pytest.mark.parametrize("width", [32, 6])
@torch.no_grad()
def test_a_decode_product_is_the_layers_own(shape, width, has_bias):
    layer, states = torch.nn.Linear(width, 10, has_bias), torch.randn(*shape, width)
    expected = layer(states)
    use_decode_products(layer)
    torch.testing.assert_close(layer(states), expected, check_stride=True)


@pytest.mark.parametrize("tile", [(4, 6, 16), (3, 4, 8)], ids=["AVX-512", "AVX2"])
@pytest.mark.parametrize("threads", [1, 3])
def test_the_kernel_at_every_edge_of_a_tile_and_a_piece(tile, threads, monkeypatch):
    for name, size in zip(("TILE_ROWS", "TILE_COLUMNS", "LANES"), tile, strict=True):
        monkeypatch.setattr(cpu_linear, name, size)
    monkeypatch.setattr("pulse_kernels.openmp.MIN_SHARED_ELEMENTS", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    for rows in range(1, 10):
        for columns in (1, 5, 6, 47, 48, 49, 151):
            states, weight = (torch.randint(-9, 9, (count, 48)).float() for count in (rows, columns))
            assert torch.equal(torch.from_numpy(cpu_linear.linear(states.numpy(), weight.numpy())), states @ weight.T)
