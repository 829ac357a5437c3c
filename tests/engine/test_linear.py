from copy import deepcopy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from supcon_mpl.engine.kernels.linear import use_onednn_linear


@given(st.lists(st.integers(0, 9), min_size=1, max_size=3), st.booleans())
def test_outputs_and_gradients_match_nn_linear(shape, bias):
    torch.manual_seed(0)
    reference = nn.Linear(24, 7, bias)
    converted = deepcopy(reference)
    use_onednn_linear(converted)
    inputs, results = torch.randn(24, *shape).movedim(0, -1).requires_grad_(), []
    for layer in (converted, reference):
        output = layer(inputs)
        results.append((output, torch.autograd.grad(output.square().sum(), [inputs, *layer.parameters()])))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(("use_autocast", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_only_float32_uses_onednn(use_autocast, dtype):
    layer = nn.Linear(8, 8)
    use_onednn_linear(layer)
    with torch.autocast("cpu", enabled=use_autocast), torch.profiler.profile() as profile:
        assert layer(torch.randn(64, 8)).dtype == dtype
    assert any(event.name == "aten::mkldnn_linear" for event in profile.events()) != use_autocast
