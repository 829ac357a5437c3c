"""Summed over every labeling of four points, the feedback term must be the gradient of the teacher's objective."""

from itertools import product
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

from supcon_mpl.methods import pseudo_labels
from supcon_mpl.methods.pseudo_labels import FEEDBACK_SIGN, PseudoLabelSettings


def measure_h(images, labels, weights, gradient):
    """Return `h` from `step_student_and_measure_h`, for one step of a linear student."""
    student = SimpleNamespace(step=lambda skip: weights.sub_(0.1 * gradient).isfinite().all())
    batch, tools = SimpleNamespace(plain=images, labels=labels), SimpleNamespace(mean=lambda value: value)
    return pseudo_labels.step_student_and_measure_h(student, lambda plain: lambda: plain @ weights, batch, tools)["h"]


def compute_cosine_with_true_gradient(seed, feedback):
    generator = torch.Generator().manual_seed(seed)
    unlabeled, labeled, teacher, student = (
        torch.randn(shape, generator=generator, dtype=torch.float64) for shape in ((4, 3), (6, 3), (3, 2), (3, 2))
    )
    teacher.requires_grad_()
    student.requires_grad_()
    true_labels = torch.arange(6) % 2

    objective = estimator = 0
    for labels in map(torch.tensor, product((0, 1), repeat=4)):
        (gradient,) = torch.autograd.grad(F.cross_entropy(unlabeled @ student, labels), student)
        after = F.cross_entropy(labeled @ (student - 0.1 * gradient), true_labels).detach()
        negative_log_likelihood = F.cross_entropy(unlabeled @ teacher, labels)
        probability = (-4 * negative_log_likelihood).exp()
        objective += probability * after
        estimator += (
            probability.detach()
            * FEEDBACK_SIGN[feedback]
            * measure_h(labeled, true_labels, student.detach().clone(), gradient)
            * negative_log_likelihood
        )
    true, estimated = (torch.autograd.grad(x, teacher, retain_graph=True)[0].flatten() for x in (objective, estimator))
    return F.cosine_similarity(true, estimated, dim=0, eps=0).item()


@pytest.mark.parametrize(("feedback", "cosine"), [(PseudoLabelSettings().feedback, 1), ("printed", -1)])
def test_the_default_descends_and_the_printed_sign_ascends(feedback, cosine):
    assert [compute_cosine_with_true_gradient(seed, feedback) for seed in range(50)] == pytest.approx([cosine] * 50)
