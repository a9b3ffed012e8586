"""The codec's kernels. This is the benchmarks' only use of the package's private names."""

from collections.abc import Callable

from lhotse_chunkstore.codec import engine


def in_use() -> str:
    return engine.kernel_name()


def available() -> list[str]:
    return engine.available_kernels()


def using(kernel: str, trial: Callable[[], float]) -> Callable[[], float]:
    """The same trial, run with another kernel."""

    def switched() -> float:
        before = in_use()
        engine.use_kernel(kernel)
        try:
            return trial()
        finally:
            engine.use_kernel(before)

    return switched
