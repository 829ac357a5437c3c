"""Segmentation of a backward pass, so that the all-reduce of early gradients overlaps the computation of the rest."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge


class BackwardSegment(NamedTuple):
    weights: list[Tensor]
    end: list[GradientEdge]
    """The single activation through which all later segments are reached; empty for the last segment."""


def split_backward_pass(outputs: Sequence[Tensor], min_elements: float) -> list[BackwardSegment]:
    """Split the autograd graph of `outputs` into segments, ordered from the outputs toward the input.

    The weights of each segment except the last have at least `min_elements` elements in total.
    """
    frontier: set[tuple[Any, int]] = {get_gradient_edge(output)[:2] for output in outputs}
    segments: list[BackwardSegment] = []
    weights: dict[Tensor, None] = {}
    while frontier:
        node = max((node for node, _ in frontier), key=lambda node: node._sequence_nr())  # autograd's execution order
        frontier = {edge for edge in frontier if edge[0] is not node}
        for source, output_index in node.next_functions:
            if hasattr(source, "variable"):
                weights[source.variable] = None
            elif source is not None:
                frontier.add((source, output_index))
        if not frontier or (len(frontier) == 1 and sum(map(Tensor.numel, weights)) >= min_elements):
            segments.append(BackwardSegment(list(weights), [GradientEdge(*edge) for edge in frontier]))
            weights = {}
    all_weights = dict.fromkeys(weight for segment in segments for weight in segment.weights)
    if len(all_weights) < sum(len(segment.weights) for segment in segments):  # segments share a weight
        return [BackwardSegment(list(all_weights), [])]
    return segments
