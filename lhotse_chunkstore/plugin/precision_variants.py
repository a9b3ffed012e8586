"""Writer classes with another default tick, which pickle can find again in any process."""

import functools

from ..storage.locations import StrPath


@functools.cache
def variant_of(base: type, default_tick_power: int) -> type:
    """``base`` has a ``Variants`` as its ``_tick_powers``."""

    class Variant(base):
        __doc__ = base.__doc__

        def __init__(
            self, storage_path: StrPath, tick_power: int = default_tick_power, mode: str | None = None, **kwargs: object
        ) -> None:
            # By name, as a user's subclass may take them in another order.
            super().__init__(storage_path, tick_power=tick_power, mode=mode, **kwargs)

    # A class is pickled as its module and the attributes that lead to it.
    Variant.__module__, Variant.__name__ = base.__module__, base.__name__
    Variant.__qualname__ = f"{base.__qualname__}._tick_powers.{default_tick_power}"
    return Variant


class Variants:
    """As an attribute of a class, has that class's variant for -10 as its own attribute ``"-10"``."""

    def __init__(self, base: type = object) -> None:
        self._base = base

    def __get__(self, instance: object, owner: type) -> "Variants":
        return Variants(owner)

    def __getattr__(self, name: str) -> type:
        if not name.removeprefix("-").isdecimal():
            raise AttributeError(name)
        return variant_of(self._base, int(name))
