"""The files of `torch.save`, read without PyTorch."""

from bridge._checkpoints.pytorch.containers import is_archive, is_legacy
from bridge._checkpoints.pytorch.tree import read, read_named, tied

__all__ = ["is_archive", "is_legacy", "read", "read_named", "tied"]
