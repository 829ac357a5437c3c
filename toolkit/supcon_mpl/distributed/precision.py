"""The compute and gradient communication dtypes of a run. With mixed GPUs, all ranks use what the oldest supports."""

from supcon_mpl.common.errors import UserError
from supcon_mpl.config.schema import Precision, RuntimeConfig
from supcon_mpl.distributed.context import DistributedContext
from supcon_mpl.distributed.hardware import DTYPES, get_fastest_precision


def resolve_precision(settings: RuntimeConfig, distributed: DistributedContext) -> Precision:
    """Return the compute precision of all ranks. Every rank must call this."""
    requested = settings.precision if settings.precision != "auto" else distributed.profile.precision
    fastest = get_fastest_precision(distributed.device)
    if requested == "bf16" and distributed.device.type == "cuda" and fastest != "bf16":
        raise UserError(f"the {distributed.device_name} does not support bf16; set runtime.precision={fastest}")
    precision = min(
        distributed.all_gather_object(fastest if requested == "auto" else requested), key=list(DTYPES).index
    )
    if settings.gradient_dtype == "fp16" and precision != "fp16":
        raise UserError(
            f"runtime.gradient_dtype=fp16 underflows without loss scaling, which precision {precision} does not use; "
            "set runtime.gradient_dtype=bf16"
        )
    return precision


def resolve_gradient_dtype(settings: RuntimeConfig, distributed: DistributedContext, precision: Precision) -> Precision:
    """Return the dtype in which gradients are all-reduced. Every rank must call this."""
    if settings.gradient_dtype != "auto":
        return settings.gradient_dtype
    return "fp32" if distributed.any_rank(distributed.profile.gradient_dtype == "fp32") else precision
