from copy import deepcopy

import pytest
import timm
import torch
from torch import nn

from supcon_mpl.engine.kernels.folding import fold_batchnorm


class SharedOutput(nn.Module):
    """The convolution's output also bypasses its BatchNorm, so the two must not be folded."""

    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(3, 16, 1, bias=False), nn.BatchNorm2d(16)

    def forward(self, images):
        raw = self.convolution(images)
        return (raw + self.norm(raw)).square().mean((2, 3))


@pytest.mark.parametrize("name", ["resnet26", "test_efficientnet", "shared"])
@pytest.mark.parametrize("training", [True, False])
def test_outputs_gradients_and_statistics_match_batchnorm(name, training):
    torch.manual_seed(0)
    reference = (SharedOutput() if name == "shared" else timm.create_model(name, num_classes=0)).train(training)
    norms = [layer for layer in reference.modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            nn.init.uniform_(tensor, 0.5, 1)
    folded = deepcopy(reference)
    fold_batchnorm(folded, 64)
    assert sum("forward" in vars(layer) for layer in folded.modules()) == (0 if name == "shared" else 2 * len(norms))
    images, results = torch.randn(8, 3, 64, 64, dtype=torch.double), []
    for network in (deepcopy(folded).double(), reference.double()):
        output = network(images)
        gradients = torch.autograd.grad(output.square().mean(), list(network.parameters()))
        results.append((output, gradients, network.state_dict()))
    torch.testing.assert_close(*results)
