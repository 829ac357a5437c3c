"""The bundled methods by name, and the lookup of custom ones."""

from faceshards.plugins import resolve_class
from supcon_mpl.common.errors import UserError
from supcon_mpl.methods.base import Method
from supcon_mpl.methods.fixmatch import FixMatch
from supcon_mpl.methods.freematch import FreeMatch
from supcon_mpl.methods.gend import GenD
from supcon_mpl.methods.mpl import MPL
from supcon_mpl.methods.ost import OST
from supcon_mpl.methods.sam import SAM
from supcon_mpl.methods.supcon import SupCon
from supcon_mpl.methods.supcon_mpl import SupConMPL
from supcon_mpl.methods.supcon_mpl_pu import SupConMPLPU
from supcon_mpl.methods.supervised import Supervised

METHODS: dict[str, type[Method]] = {
    "supervised": Supervised,
    "supcon": SupCon,
    "mpl": MPL,
    "supcon-mpl": SupConMPL,
    "supcon-mpl-pu": SupConMPLPU,
    "ost": OST,
    "fixmatch": FixMatch,
    "freematch": FreeMatch,
    "gend": GenD,
    "sam": SAM,
}


def find_method(name: str) -> type[Method]:
    method = resolve_class(name, Method, METHODS, "method.name")
    streams = set(getattr(method, "streams", ()))
    if "labeled" not in streams or streams - {"labeled", "unlabeled"}:
        raise UserError(
            f"{name}.streams must map 'labeled', and optionally 'unlabeled', to Views; "
            f"its keys are {sorted(map(str, streams))}"
        )
    if method.teacher_method and not issubclass(method.Settings, method.teacher_method.Settings):
        required_base = f"{method.teacher_method.__name__}.Settings"
        raise UserError(
            f"{name} passes its settings to its teacher_method; make its Settings a subclass of {required_base}"
        )
    return method


def get_method_defaults(method: type[Method]) -> dict[str, object]:
    """Return the default of each setting of `method`, by dotted key."""
    return {
        f"method.{key}": field.get_default(call_default_factory=True)
        for key, field in method.Settings.model_fields.items()
    }
