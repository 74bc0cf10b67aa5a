"""Rule 2's arithmetic, with bits that depend on no processor, C library or version of numpy.

Each of those has an `exp` and a `log` of its own, and they round differently.
"""

import numpy as np

from logitree_nodes.kernels.loader import NoKernels, library
from logitree_nodes.runtime.arrays import Doubles, Floats


def exp_sum(row: Floats, maximum: np.float32, temperature: float) -> float:
    """Of (row - maximum) / temperature. Without the kernels, its last bits are numpy's."""
    try:
        return library().exp_sum(row, temperature)
    except NoKernels:
        return float(np.exp((row.astype(np.float64) - maximum) / temperature).sum())


def all_sums(
    row: Floats, maximum: np.float32, temperature: float, marks: Floats | None
) -> tuple[float, float, float]:
    """That sum, then with each term times its exponent, and then times its mark."""
    try:
        return library().all_sums(row, temperature, marks)
    except NoKernels:
        terms = np.exp(exponents := (row.astype(np.float64) - maximum) / temperature)
        marked = 0 if marks is None else (terms * marks).sum()
        return float(terms.sum()), float((terms * exponents.clip(-1000)).sum()), float(marked)


def log(values: Doubles) -> Doubles:
    """NaN for what is not finite and above 0."""
    try:
        return library().log(values)
    except NoKernels:
        return np.asarray(np.log(np.where(np.isfinite(values) & (values > 0), values, np.nan)))
