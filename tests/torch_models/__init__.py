"""PyTorch models in the usual styles, to be translated."""
