import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from supcon_mpl.methods.losses import REJECTED, supcon_sum
from support.transcription import compute_anchor_losses


def create_unit_vectors(count, seed=0):
    return F.normalize(torch.randn(count, 16, generator=torch.Generator().manual_seed(seed)), dim=1)


@given(st.lists(st.integers(REJECTED, 3), min_size=1, max_size=12), st.sampled_from([0.05, 0.1, 1.0]))
def test_supcon_and_its_gradient_match_the_reference(labels, temperature):
    labels, embeddings = torch.tensor(labels), create_unit_vectors(len(labels)).requires_grad_()
    accepted = labels != REJECTED
    expected = sum(
        compute_anchor_losses(embeddings[accepted].double(), labels[accepted], temperature), 0 * embeddings.sum()
    )
    actual = supcon_sum(embeddings, labels, temperature)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5, abs=1e-5)
    gradients = [torch.autograd.grad(loss, embeddings)[0] for loss in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("labels", [[0, 1, 2, 3], [REJECTED] * 4, [0]])
def test_supcon_without_positives_is_zero_and_so_is_its_gradient(labels):
    embeddings = create_unit_vectors(len(labels)).requires_grad_()
    loss = supcon_sum(embeddings, torch.tensor(labels), 0.1)
    loss.backward()
    assert loss == 0
    assert not embeddings.grad.any()


def test_supcon_is_exact_under_fp16_where_the_exponentials_would_underflow():
    embeddings, labels = create_unit_vectors(12).half(), torch.arange(12) % 2
    with torch.autocast("cpu", torch.float16):
        actual = supcon_sum(embeddings, labels, 0.02)
    assert actual.dtype == torch.float32
    assert actual.item() == pytest.approx(
        sum(compute_anchor_losses(embeddings.double(), labels, 0.02)).item(), rel=1e-5
    )


def test_anchor_losses_of_all_ranks_sum_to_the_total():
    embeddings, labels = create_unit_vectors(12), torch.arange(12) % 3 - 1
    rank_losses = [supcon_sum(embeddings, labels, 0.1, slice(start, start + 4)) for start in (0, 4, 8)]
    torch.testing.assert_close(sum(rank_losses), supcon_sum(embeddings, labels, 0.1))
