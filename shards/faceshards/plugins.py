"""Loading of user classes named as `module:Class`. Only names that the user supplied are imported."""

import re
import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from faceshards.errors import UserError

_imported_names: set[str] = set()


def is_plugin(name: str) -> bool:
    return re.fullmatch(r"\w+(\.\w+)*:\w+", name) is not None


def was_imported(name: str) -> bool:
    """Return whether the user named this class in this process. A name in a stored file must not trigger an import."""
    return name in _imported_names


def import_class(name: str) -> type:
    """Import the class `name` from the environment or, failing that, the working directory."""
    if not is_plugin(name):
        raise UserError(f"'{name}' is not a class name; use the format module:Class")
    module, _, attribute = name.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # last, so that local files cannot shadow a library
    try:
        plugin_class = getattr(import_module(module), attribute, None)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{name} needs the module {error.name}; put it in the working directory of every rank, or install it"
        ) from error
    if not isinstance(plugin_class, type):
        raise UserError(f"{sys.modules[module].__file__} has no class {attribute}; correct the name {name}")
    _imported_names.add(name)
    return plugin_class


def resolve_class(name: str, base: type, bundled: Mapping[str, Any], setting: str) -> Any:
    """Return `bundled[name]`, or import `name` as a subclass of `base`. Errors refer to the key `setting`."""
    if name in bundled:
        return bundled[name]
    if not is_plugin(name):
        raise UserError(f"unknown name '{name}'; set {setting} to {', '.join(bundled)} or a custom module:Class")
    plugin_class = import_class(name)
    if not issubclass(plugin_class, base):
        raise UserError(f"{setting} needs a subclass of supcon_mpl.extend.{base.__name__}; derive {name} from it")
    if missing_methods := sorted(getattr(plugin_class, "__abstractmethods__", ())):
        raise UserError(f"{name} lacks {' and '.join(missing_methods)}; implement every abstract method")
    return plugin_class
