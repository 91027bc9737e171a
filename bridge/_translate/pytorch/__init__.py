"""The PyTorch front end: the widths are in `__init__` already, so the work is in `forward`."""

from bridge._translate.pytorch.front import draft as draft
