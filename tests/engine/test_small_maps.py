from copy import deepcopy

import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from torch import nn

from supcon_mpl.engine.kernels.small_maps import SmallMapConv2d, use_small_map_convolutions


@settings(max_examples=100)
@example(2, 3, 1, 1, True, 1)
@example(4, 3, 1, 1, False, 1)
@example(8, 3, 1, 1, True, 1)
@example(4, 3, 2, 1, True, 1)
@example(8, 3, 2, 1, False, 1)
@example(6, 1, 1, 0, True, 1)
@example(11, 1, 2, 0, False, 1)
@example(4, 5, 2, 2, True, 4)
@example(2, 3, 1, 1, False, 4)
@example(7, 1, 2, 0, True, 1)
@given(
    st.integers(1, 8),
    st.integers(1, 5),
    st.integers(1, 3),
    st.integers(0, 2),
    st.booleans(),
    st.sampled_from([1, 2, 4]),
)
def test_outputs_and_gradients_match_conv2d(map_size, kernel, stride, padding, bias, groups):
    assume(map_size + 2 * padding >= kernel)
    torch.manual_seed(0)
    reference = nn.Conv2d(4, 4 if groups == 4 else 6, kernel, stride, padding, bias=bias, groups=groups)
    converted = deepcopy(reference)
    use_small_map_convolutions(converted)
    assert isinstance(converted, SmallMapConv2d) == (
        groups == 4 or (groups == 1 and (kernel, padding) in ((1, 0), (3, 1)))
    )
    images = torch.randn(4, 4, map_size, map_size, requires_grad=True)
    results = []
    for layer in (converted, reference):
        output = layer(images)
        inputs = [images, *layer.parameters()]
        gradients = torch.autograd.grad(output.square().sum(), inputs, create_graph=True)
        squared_norm = sum((gradient / output.numel()).square().sum() for gradient in gradients)
        second_gradients = torch.autograd.grad(squared_norm, inputs)  # for MAML
        results.append((output, gradients, second_gradients))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kernel", "stride", "map_size", "groups"),
    [
        (3, 1, 2, 1),
        (3, 1, 4, 1),
        (3, 2, 4, 1),
        (1, 1, 2, 1),
        (1, 2, 16, 1),
        (5, 2, 7, 32),
        (5, 1, 4, 32),
        (3, 1, 2, 32),
    ],
)
def test_bf16_error_is_within_a_small_factor_of_conv2d(kernel, stride, map_size, groups):
    torch.manual_seed(0)
    convolution = torch.nn.Conv2d(32, 32, kernel, stride, kernel // 2, groups=groups)
    converted, images = deepcopy(convolution), torch.randn(8, 32, map_size, map_size).relu().requires_grad_()
    use_small_map_convolutions(converted)

    def run_forward_backward(layer, in_bf16):
        with torch.autocast("cpu", torch.bfloat16, in_bf16):
            outputs = layer(images)
        return outputs, *torch.autograd.grad(outputs.float().sin().sum(), [images, layer.weight])

    max_error_ratio = 4 if (kernel, stride, map_size, groups) == (3, 1, 2, 1) else 2.5
    results = (
        run_forward_backward(convolution, False),
        run_forward_backward(convolution, True),
        run_forward_backward(converted, True),
    )
    for exact, reference, actual in zip(*results, strict=True):
        assert actual.dtype == reference.dtype
        assert (actual - exact).norm() < max_error_ratio * (reference - exact).norm()
