import pytest
import torch

from pulse_swarm.model.linear import MAX_ROWS, transpose_thin_products


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("shape", [(0,), (), (3, 1), (1, 8), (3, 5), (MAX_ROWS,)])
@torch.no_grad()
def test_a_transposed_product_is_the_layers_own(shape, has_bias):
    layer, states = torch.nn.Linear(6, 10, has_bias), torch.randn(*shape, 6)
    expected = layer(states)
    transpose_thin_products(layer)
    torch.testing.assert_close(layer(states), expected, check_stride=True)
