"""A reference implementation of docs/method.md in plain PyTorch, which shares no logic with the package."""

import torch
from torch.nn import functional as F


def compute_anchor_losses(embeddings, labels, temperature=0.1):
    """Return the SupCon loss of each anchor that has a positive."""
    losses = []
    for anchor in range(len(labels)):
        others = [other for other in range(len(labels)) if other != anchor]
        positives = [other for other in others if labels[other] == labels[anchor]]
        if positives:
            affinity = (embeddings @ embeddings[anchor] / temperature).exp()
            losses.append(-(affinity[positives] / affinity[others].sum()).log().mean())
    return losses


def compute_mean_supcon(embeddings, labels):
    return torch.stack(compute_anchor_losses(embeddings, labels)).mean()


def step_optimizer(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train_mpl(teacher, student, all_batches, lr, threshold, ramp):
    teacher_adam, student_adam = (torch.optim.Adam(network.parameters(), lr) for network in (teacher, student))
    feedback = []
    for step, batches in enumerate(all_batches, 1):
        labeled, unlabeled = batches["labeled"], batches["unlabeled"]
        weak_logits = teacher.eval()(unlabeled.plain).detach()
        confidence, pseudo_labels = weak_logits.softmax(1).max(1)

        loss = F.cross_entropy(student.train()(unlabeled.views[:, 0]), pseudo_labels)
        loss_before = F.cross_entropy(student.eval()(labeled.plain), labeled.labels).item()
        step_optimizer(student_adam, loss)
        h = loss_before - F.cross_entropy(student(labeled.plain), labeled.labels).item()

        logits = teacher.train()(torch.cat([labeled.views[:, 0], unlabeled.views[:, 0]]))
        labeled_logits, strong_logits = logits[: len(labeled)], logits[len(labeled) :]
        uda = (
            -((weak_logits / 0.7).softmax(1) * strong_logits.log_softmax(1)).sum(1) * (confidence >= threshold)
        ).mean()
        loss = F.cross_entropy(labeled_logits, labeled.labels) + 8 * min(1, step / ramp) * uda
        step_optimizer(teacher_adam, loss + h * F.cross_entropy(strong_logits, pseudo_labels))
        feedback.append(h)
    return feedback


def train_supcon_mpl(teacher, student, all_batches, lr, threshold, sign=1):
    """Train both networks in place, and return each step's h."""
    encoder_adam = torch.optim.Adam([*teacher.encoder.parameters(), *teacher.projection.parameters()], lr)
    classifier_adam = torch.optim.Adam(teacher.classifier.parameters(), lr)
    student_adam = torch.optim.Adam(student.parameters(), lr)

    feedback = []
    for batches in all_batches:
        labeled, unlabeled = batches["labeled"], batches["unlabeled"]

        with torch.no_grad():  # 1
            e_l, e_u = teacher.eval().encoder(labeled.plain), teacher.encoder(unlabeled.plain)
            confidence, pseudo_labels = teacher.classifier(e_u).softmax(1).max(1)
        accepted = confidence >= threshold

        features = student.train().encoder(unlabeled.views.flatten(0, 1))  # 2
        features, targets = features[accepted.repeat_interleave(2)], pseudo_labels[accepted].repeat_interleave(2)
        loss = compute_mean_supcon(student.projection(features), targets)
        loss = loss + F.cross_entropy(student.classifier(features.detach()), targets)

        loss_before = F.cross_entropy(student.eval()(labeled.plain), labeled.labels).item()  # 3
        step_optimizer(student_adam, loss)
        h = loss_before - F.cross_entropy(student(labeled.plain), labeled.labels).item()  # 4

        embeddings = teacher.projection(teacher.train().encoder(labeled.views.flatten(0, 1)))  # 5
        step_optimizer(encoder_adam, compute_mean_supcon(embeddings, labeled.labels.repeat_interleave(2)))

        loss = F.cross_entropy(teacher.classifier(e_l), labeled.labels)  # 6
        loss = loss + sign * h * F.cross_entropy(teacher.classifier(e_u[accepted]), pseudo_labels[accepted])
        step_optimizer(classifier_adam, loss)
        feedback.append(h)
    return feedback
