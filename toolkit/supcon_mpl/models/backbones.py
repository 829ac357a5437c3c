"""timm backbones by name, from a hub or from a directory, with pretrained weights or those of a file."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import try_to_load_from_cache
from torch import nn
from torch.overrides import TorchFunctionMode

from faceshards.errors import list_causes
from faceshards.filesystem.retry import call_with_retries, is_transient
from supcon_mpl.common.errors import UserError, describe_error

SOURCE_PREFIXES = ("hf-hub:", "hf_hub:", "local-dir:")
OPENAI_WEIGHTS = "open_clip_model.safetensors"
"""By default, timm would load a pickle from the repositories of OpenAI's CLIP."""
NETWORK_LIBRARIES = ("huggingface_hub", "http", "urllib")
"""Prefixes of the modules whose exceptions mean that a download failed."""
RANDOM_INIT_FUNCTIONS = ("uniform_", "normal_", "kaiming_uniform_", "erfinv_")
SENTINEL_SEED = 0x5EED_1E55
LOADING_ARGUMENTS = ("pretrained", "checkpoint", "cache_dir")
"""Prefixes of the arguments with which untrusted settings could make timm open a file or a URL."""


def uses_quickgelu(name: str) -> bool:
    return "_clip_quickgelu_" in name


def find_quickgelu_variant(name: str, pretrained_config: Mapping[str, Any]) -> str | None:
    """Return the QuickGELU variant of `name`, if timm lists the weights of `pretrained_config` under one."""
    if "_clip_" not in name or uses_quickgelu(name):
        return None
    variant = f"{name.partition('.')[0].replace('_clip_', '_clip_quickgelu_')}.{pretrained_config.get('tag')}"
    return variant if variant in timm.list_models(include_tags=True) else None


def find_architecture(backbone: str, correct_activation: bool = True) -> tuple[str, dict[str, Any]]:
    """Return the name and arguments that build `backbone` without access to its hub or directory.

    The config.json of OpenAI's and some other CLIP weights names the GELU architecture. `correct_activation`
    selects the QuickGELU one, with which they were trained.
    """
    if not backbone.startswith(SOURCE_PREFIXES):
        return backbone, {}
    name, pretrained_config, arguments = _read_source_config(backbone)
    variant = find_quickgelu_variant(name, pretrained_config) if correct_activation else None
    return variant or name, arguments


def _read_source_config(backbone: str) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Return the architecture, pretrained config and model arguments in the config.json of `backbone`."""
    try:
        resolved = _retry_download(lambda: timm.models.resolve_model_input_args(backbone))
    except Exception as error:  # the hub client has no common base for its failures
        raise UserError(
            f"cannot read the config.json of {backbone} ({describe_error(error)}); name a model in timm's format, "
            "or set its architecture as model.backbone and its file as model.weights"
        ) from error
    return resolved["model_name"], resolved["pretrained_cfg"], resolved.get("pretrained_model_args", {})


def _is_download_error(error: BaseException) -> bool:
    return any(type(cause).__module__.startswith(NETWORK_LIBRARIES) for cause in list_causes(error))


def _retry_download[T](download: Callable[[], T]) -> T:
    return call_with_retries(download, should_retry=lambda error: _is_download_error(error) and is_transient(error))


def create_backbone(
    name: str, arguments: Mapping[str, Any], image_size: int, weights_source: str | Path | None = None
) -> nn.Module:
    """Build the backbone with the weights of `weights_source`: a file, a timm name, or None for random weights."""
    known_names = {*timm.list_models(), *timm.list_models(include_tags=True)}
    if name not in known_names:
        nearest = get_close_matches(name.lower(), known_names, n=1, cutoff=0)[0]
        raise UserError(f"timm has no backbone '{name}'; did you mean model.backbone={nearest}?")
    if forbidden_keys := [key for key in arguments if key.startswith(LOADING_ARGUMENTS)]:
        raise UserError(
            f"the backbone argument {forbidden_keys[0]} of {name} would make timm load a file or a URL; "
            "remove that argument"
        )
    defaults = timm.get_pretrained_cfg(name)
    options = {**arguments, "num_classes": 0}
    if "img_size" in arguments or (defaults and defaults.fixed_input_size):
        options["img_size"] = image_size
    if weights_source is None:
        return timm.create_model(name, **options)
    pretrained_config = _get_pretrained_config(name, weights_source)

    def load_network() -> nn.Module:
        with _use_sentinel_seed(), ZeroInitMode() if weights_source == name else nullcontext():
            return timm.create_model(name, pretrained=True, pretrained_cfg=pretrained_config, **options)

    try:
        network = _retry_download(load_network)
    except Exception as error:
        raise _create_load_error(name, weights_source, image_size, pretrained_config, error) from error
    if weights_source != name:  # user-supplied weights may be incomplete
        with _use_sentinel_seed():
            _check_weights_loaded(network, create_backbone(name, arguments, image_size), weights_source)
    return network


def _get_pretrained_config(name: str, weights_source: str | Path) -> dict[str, Any]:
    """Return timm's `pretrained_cfg` that loads the architecture `name` from `weights_source`."""
    if isinstance(weights_source, str) and weights_source.startswith(SOURCE_PREFIXES):
        config = _read_source_config(weights_source)[1]
    else:
        config = timm.models.resolve_pretrained_cfg(name).to_dict()
        if variant := find_quickgelu_variant(name, config):
            raise UserError(
                f"the weights of {name} were trained with QuickGELU, not GELU; set model.backbone={variant}"
            )
    if isinstance(weights_source, Path):
        if not weights_source.is_file():
            raise UserError(f"model.weights names {weights_source}, which is not a file")
        return config | {"file": str(weights_source), "custom_load": weights_source.suffix == ".npz"}
    if config.get("tag") == "openai" and str(config.get("hf_hub_id")).startswith("timm/"):
        return config | {"hf_hub_filename": OPENAI_WEIGHTS}
    return config


class ZeroInitMode(TorchFunctionMode):
    """A mode that replaces random weight initialization, which takes seconds for a large model, with zeros."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") in RANDOM_INIT_FUNCTIONS:
            return (arguments[0] if arguments else keywords["tensor"]).detach().zero_()
        return function(*arguments, **keywords or {})


@contextmanager
def _use_sentinel_seed() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(SENTINEL_SEED)
        yield


def _check_weights_loaded(network: nn.Module, initial_network: nn.Module, weights_source: str | Path) -> None:
    """Raise if a weight still equals that of `initial_network`: timm silently skips keys that a file lacks."""
    for (key, weight), initial_weight in zip(network.named_parameters(), initial_network.parameters(), strict=True):
        if (
            initial_weight.dim() > 1
            and initial_weight.min() < initial_weight.max()
            and torch.equal(weight, initial_weight)
        ):
            raise UserError(
                f"{weights_source} has no weights for {key}; use a file with timm's parameter names for this backbone"
            )


def _describe_weights(weights_source: str | Path, pretrained_config: Mapping[str, Any]) -> str:
    """Return the file, or the repository and file, that timm reads the weights of `weights_source` from."""
    if pretrained_config.get("file") or not pretrained_config.get("hf_hub_id"):
        return str(pretrained_config.get("file") or pretrained_config.get("url") or weights_source)
    repository, _, revision = pretrained_config["hf_hub_id"].partition("@")
    filename = pretrained_config.get("hf_hub_filename") or "model.safetensors"
    cached_path = try_to_load_from_cache(repository, filename, revision=revision or None)
    return f"{filename} of {repository}" + (f", cached as {cached_path}" if isinstance(cached_path, str) else "")


def _create_load_error(
    name: str, weights_source: str | Path, image_size: int, pretrained_config: Mapping[str, Any], error: Exception
) -> UserError:
    weights, cause = _describe_weights(weights_source, pretrained_config), describe_error(error)
    if _is_download_error(error):
        return UserError(
            f"could not download {weights} ({cause}); fetch it on a machine with internet access and give it as "
            "model.weights, or set model.pretrained=false"
        )
    native_size = pretrained_config.get("input_size", [image_size])[-1]
    if not pretrained_config.get("file") and "size mismatch" in str(error) and image_size != native_size:
        return UserError(
            f"the pretrained weights of {name} fit only {native_size} px images, not {image_size}; "
            f"set model.size={native_size}, or model.pretrained=false"
        )
    return UserError(
        f"cannot load {weights} into {name} at {image_size} px ({cause}); "
        "replace that file with weights of this backbone"
    )
