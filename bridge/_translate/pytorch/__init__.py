"""The PyTorch front end: the widths are in `__init__` already, so the work is in `forward`."""

from bridge._translate.pytorch import tables as tables  # Importing it fills the rules.
from bridge._translate.pytorch.front import draft as draft
