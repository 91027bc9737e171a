"""The state of PyTorch's Adam, AdamW and SGD, as the source of an Optax state."""
