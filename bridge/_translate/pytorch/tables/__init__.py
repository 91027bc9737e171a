"""PyTorch's operators and layers in NNX. Importing this fills `rules.RULES`.

The rules' parameters are PyTorch's, defaults included, and each arrives as a `Code`.
"""

from bridge._translate.pytorch.tables import (  # noqa: F401
    creating,
    functional,
    initializers,
    layers,
    moving,
    pointwise,
    reductions,
    spatial,
)
