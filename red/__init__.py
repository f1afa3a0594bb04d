__version__ = "0.3.0"

# A module is imported when first used, so `import red` is instant and `red.models` just works.

import importlib
import importlib.util
import sys
from functools import partial
from types import ModuleType


def _import_submodule(package: str, name: str) -> ModuleType:
    if not name.isidentifier() or name.startswith("_") or not importlib.util.find_spec(f"{package}.{name}"):
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return importlib.import_module(f"{package}.{name}")


def __getattr__(name: str) -> ModuleType:
    return _import_submodule(__name__, name)


class _RootPackage(ModuleType):
    """Gives each sub-package the same `__getattr__` when the import system binds it to `red`."""

    def __setattr__(self, name: str, value: object) -> None:
        if isinstance(value, ModuleType) and hasattr(value, "__path__"):
            vars(value).setdefault("__getattr__", partial(_import_submodule, value.__name__))
        super().__setattr__(name, value)


sys.modules[__name__].__class__ = _RootPackage
