"""`translate`: from a Linen, Haiku or PyTorch model to Flax NNX source."""
