"""ATen's operators in JAX. Those that are not here are decomposed into those that are."""

from bridge._backends.torch.operators import (  # noqa: F401
    convolutions,
    creating,
    indexing,
    linalg,
    moving,
    norms,
    pointwise,
    pools,
    products,
    random,
    recurrent,
    reductions,
    resizing,
    scattering,
)
from bridge._backends.torch.operators.table import Site, Unsupported, lowering_of

__all__ = ["Site", "Unsupported", "lowering_of"]
