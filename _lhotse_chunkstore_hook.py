"""Registers the chunkstore backends as soon as Lhotse has been imported.

``lhotse_chunkstore.pth`` runs this in every Python process, so it imports only what Python has
already loaded, and lives outside the package.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def at_start_up() -> None:
    if os.environ.get("LHOTSE_CHUNKSTORE_NO_HOOK", "") in ("", "0"):
        register_with_lhotse()


def register_with_lhotse() -> None:
    """Registers now if Lhotse is loaded, and otherwise when it is."""
    if "lhotse" in sys.modules:
        _register()
    elif _Finder not in map(type, sys.meta_path):
        sys.meta_path.insert(0, _Finder())


def _register() -> None:
    try:
        __import__("lhotse_chunkstore.plugin")
    except Exception as error:
        # Not a warning: under `-W error` that would break `import lhotse`.
        import logging

        logging.getLogger("lhotse_chunkstore").warning(
            "The chunkstore backends are not registered with Lhotse (%r). Reinstall lhotse-chunkstore.", error
        )


class _Finder:
    """Wraps the loader that the other finders pick for ``lhotse``.

    It waits for the top-level package, because ``lhotse.features.io`` finishes while the rest of
    Lhotse is half imported.
    """

    searching = False

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name != "lhotse" or self.searching:
            return None
        self.searching = True  # another hook may ask every finder in turn, as this one does
        try:
            for finder in list(sys.meta_path):
                spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _Loader(spec)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            self.searching = False


class _Loader:
    def __init__(self, spec: "ModuleSpec") -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "ModuleType") -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        _register()
