"""Convolutions on small feature maps as matrix products, for a CPU.

At 64 px most of a ResNet's 3x3 convolutions are on maps of 8x8 or less. There a change of basis (Winograd 1980)
needs a quarter of the multiplications, and is itself a small matrix product. In 16 bits only the variant for 2x2 maps
is accurate enough.
"""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_input

WINOGRAD_MAP_SIZES, STRIDE_2_MAP_SIZES, MAX_LINEAR_MAP_SIZE = (2, 4, 8), (4, 8), 4
TILE_SIZE = 4
INTERPOLATION_POINTS = (0, 1, -1, 2, -0.5)
"""Polynomial build_vandermonde points, with infinity as the sixth. They keep the float32 error near 3e-6."""


def _build_bases_1d(map_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the transforms of one axis: pixels to [tiles, products], taps to products, products to tile outputs."""
    if map_size == 2:  # padding leaves a 2x2 Toeplitz matrix, which takes three products
        pixels, taps = [[[1, 1], [0, 1], [1, 0]]], [[0, 1, 0], [0, -1, 1], [1, -1, 0]]
        return np.array(pixels), np.array(taps), np.array([[1, 1, 0], [1, 0, 1]])

    def build_vandermonde(term_count: int) -> np.ndarray:
        return np.vstack([np.vander(INTERPOLATION_POINTS, term_count, increasing=True), np.eye(term_count)[-1]])

    padded = np.eye(map_size + 2)[:, 1:-1]
    tiles = np.stack([padded[start : start + TILE_SIZE + 2] for start in range(0, map_size, TILE_SIZE)])
    return (
        np.linalg.inv(build_vandermonde(TILE_SIZE + 2)).T @ tiles,
        build_vandermonde(3),
        build_vandermonde(TILE_SIZE).T,
    )


@cache
def _build_bases_2d(map_size: int) -> list[Tensor]:
    pixels, taps, outputs = _build_bases_1d(map_size)
    planar = np.einsum("iah,jbw->ijabhw", pixels, pixels).reshape(-1, map_size * map_size)
    return [torch.tensor(basis).float() for basis in (planar, np.kron(taps, taps), np.kron(outputs, outputs))]


def _apply_basis(basis: Tensor, stack: Tensor) -> Tensor:
    return torch.bmm(basis.to(stack.dtype).expand(len(stack), -1, -1), stack)


def _maps_to_rows(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1).flatten(1, 2)


def _rows_to_maps(rows: Tensor) -> Tensor:
    return rows.unflatten(1, (math.isqrt(rows.shape[1]), -1)).permute(0, 3, 1, 2)


def _transform_inputs(images: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return `images` as [products, tiles, in_channels] and `weight` as [products, out_channels, in_channels]."""
    from_pixels, from_taps, _ = _build_bases_2d(images.shape[3])
    pixels = _apply_basis(from_pixels, _maps_to_rows(images)).view(-1, len(from_taps), images.shape[1])
    return pixels.transpose(0, 1), _apply_basis(from_taps, _maps_to_rows(weight)).transpose(0, 1)


class _WinogradConv(torch.autograd.Function):
    """Winograd convolution. Autograd would save the larger transformed inputs, and transpose the weight gradient."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(images, weight)
        (pixels, taps), map_size = _transform_inputs(images, weight), images.shape[3]
        tiles = _apply_basis(_build_bases_2d(map_size)[2], torch.bmm(pixels, taps.mT).transpose(0, 1))
        tile_size = min(TILE_SIZE, map_size)
        rows = tiles.view(
            len(images), map_size // tile_size, map_size // tile_size, tile_size, tile_size, -1
        ).transpose(2, 3)
        # Detach, because autograd forbids in-place changes to a view that a custom function returns.
        return _rows_to_maps(rows.reshape(len(images), map_size * map_size, -1)).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        batch_size, channels, map_size, _ = gradient.shape
        (from_pixels, from_taps, to_outputs), tile_size = _build_bases_2d(map_size), min(TILE_SIZE, map_size)
        tiles = (
            _maps_to_rows(gradient)
            .view(batch_size, map_size // tile_size, tile_size, map_size // tile_size, tile_size, channels)
            .transpose(2, 3)
        )
        products = _apply_basis(to_outputs.T, tiles.reshape(-1, tile_size * tile_size, channels)).transpose(0, 1)
        pixels, taps = _transform_inputs(*ctx.saved_tensors)
        grad_pixels = torch.bmm(products, taps).transpose(0, 1).reshape(batch_size, len(from_pixels), -1)
        grad_taps = torch.bmm(products.mT, pixels).transpose(0, 1)
        return _rows_to_maps(_apply_basis(from_pixels.T, grad_pixels)), _rows_to_maps(
            _apply_basis(from_taps.T, grad_taps)
        )


class _PointwiseConv(torch.autograd.Function):
    """oneDNN's 1x1 convolution, except for the weight gradient, where oneDNN takes up to twice as long as a matmul."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(images, weight)
        return F.conv2d(images, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        images, weight = ctx.saved_tensors
        chunk_count = math.gcd(len(images), torch.get_num_threads())  # one thin matmul would leave cores idle
        outputs, inputs = (_maps_to_rows(maps).reshape(chunk_count, -1, maps.shape[1]) for maps in (gradient, images))
        grad_weight = (outputs.mT @ inputs).sum(0).view_as(weight) if ctx.needs_input_grad[1] else None
        grad_bias = outputs.sum(1).sum(0) if ctx.needs_input_grad[2] else None
        return F.conv_transpose2d(gradient, weight), grad_weight, grad_bias


class _DepthwiseConv(torch.autograd.Function):
    """Depthwise convolution with a map-sized kernel: oneDNN's weight gradient costs up to 200 forward passes."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, geometry: dict[str, Any]) -> Tensor:
        ctx.save_for_backward(images, weight)
        ctx.geometry = geometry
        return F.conv2d(images, weight, groups=len(weight), **geometry)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        images, weight = ctx.saved_tensors
        pixels = torch.eye(images[0, 0].numel(), dtype=images.dtype).view(-1, 1, *images.shape[2:])
        connectivity = F.unfold(pixels, weight.shape[2:], **ctx.geometry)  # [pixel, tap, output pixel]
        inputs, outputs = (maps.flatten(2).transpose(0, 1).contiguous() for maps in (images, gradient))
        grad_weight = torch.einsum("cpo,pto->ct", inputs.mT @ outputs, connectivity).view_as(weight)
        return conv2d_input(images.shape, weight, gradient, groups=len(weight), **ctx.geometry), grad_weight, None


def _convolve_stride_2(images: Tensor, weight: Tensor) -> Tensor:
    """Compute a 3x3 convolution of stride 2 one tap at a time, so that no padding is multiplied."""
    output_size = images.shape[3] // 2
    phases = _maps_to_rows(images).unflatten(1, (output_size, 2, output_size, 2)).permute(2, 4, 1, 3, 0, 5).contiguous()
    # [odd row, odd column, row, column, image, channel]

    def sum_taps(products: list[Tensor], axis: int) -> Tensor:
        return F.pad(products[0], (0, 0) * (3 - axis) + (1, 0)) + products[1] + products[2]

    def convolve_kernel_row(rows: Tensor, taps: Tensor) -> Tensor:
        even, odd = rows.unbind()
        return sum_taps(list(map(F.linear, (odd[:, :-1].contiguous(), even, odd), taps.unbind(2))), 1)

    even, odd = phases.unbind()
    row_outputs = list(map(convolve_kernel_row, (odd[:, :-1], even, odd), weight.unbind(2)))
    return sum_taps(row_outputs, 0).permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


class SmallMapConv2d(nn.Conv2d):
    def _conv_forward(self, images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not torch.is_autocast_enabled("cpu"):
            return self._convolve(images, weight, bias)
        dtype = torch.get_autocast_dtype("cpu")
        # oneDNN's 16-bit backward pass is up to 18 times slower than its float32 one for these convolutions.
        is_slow_in_16_bits = self.groups > 1 and (self.kernel_size, self.stride) != ((3, 3), (1, 1))
        compute_dtype = (
            torch.float32 if is_slow_in_16_bits and torch.is_grad_enabled() and weight.requires_grad else dtype
        )
        with torch.autocast("cpu", enabled=False):
            cast_bias = None if bias is None else bias.to(compute_dtype)
            return self._convolve(images.to(compute_dtype), weight.to(compute_dtype), cast_bias).to(dtype)

    def _convolve(self, images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        stride, map_size, is_16_bit = self.stride[0], images.shape[3], images.element_size() == 2
        if self.groups == 1 and self.kernel_size == (1, 1):
            pixels = images.permute(0, 2, 3, 1)[:, ::stride, ::stride].contiguous()
            if map_size > MAX_LINEAR_MAP_SIZE * stride:
                return (F.conv2d if is_16_bit else _PointwiseConv.apply)(pixels.permute(0, 3, 1, 2), weight, bias)
            return F.linear(pixels, weight.flatten(1), bias).permute(0, 3, 1, 2)
        is_dense_square = self.groups == 1 and map_size == images.shape[2]
        if self.groups > 1 and map_size <= self.kernel_size[0] and weight.requires_grad and not is_16_bit:
            outputs = _DepthwiseConv.apply(images, weight, {"stride": self.stride, "padding": self.padding})
        elif (
            is_dense_square
            and stride == 1
            and map_size in (WINOGRAD_MAP_SIZES[:1] if is_16_bit else WINOGRAD_MAP_SIZES)
        ):
            outputs = _WinogradConv.apply(images, weight)
        elif (
            is_dense_square
            and stride == 2
            and map_size in (STRIDE_2_MAP_SIZES[:1] if is_16_bit else STRIDE_2_MAP_SIZES)
        ):
            outputs = _convolve_stride_2(images, weight)
        else:
            return super()._conv_forward(images, weight, bias)
        return outputs if bias is None else outputs + bias[:, None, None]


def use_small_map_convolutions(network: nn.Module) -> None:
    """Convert the supported convolutions of `network` in place. Parameters and state_dict keys are unchanged."""
    for layer in network.modules():
        if type(layer) is not nn.Conv2d or layer.dilation != (1, 1) or layer.padding_mode != "zeros":
            continue
        is_dense = layer.groups == 1 and (layer.kernel_size, layer.padding) in (((1, 1), (0, 0)), ((3, 3), (1, 1)))
        is_depthwise = 1 < layer.groups == layer.in_channels == layer.out_channels and isinstance(layer.padding, tuple)
        if is_depthwise or (is_dense and layer.stride[0] == layer.stride[1]):
            layer.__class__ = SmallMapConv2d
