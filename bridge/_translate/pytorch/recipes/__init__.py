"""Finding how a module was made, which PyTorch does not keep."""
