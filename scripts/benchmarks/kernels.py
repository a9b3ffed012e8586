"""The codec's kernels. This is the benchmarks' only use of the package's private names."""

from collections.abc import Callable

from lhotse_chunkstore.codec.engine import ENGINE, available_kernels


def in_use() -> str:
    return ENGINE.kernel_name


def available() -> list[str]:
    return available_kernels()


def using(kernel: str, trial: Callable[[], float]) -> Callable[[], float]:
    """The same trial, run with another kernel."""

    def switched() -> float:
        before = in_use()
        ENGINE.use_kernel(kernel)
        try:
            return trial()
        finally:
            ENGINE.use_kernel(before)

    return switched
