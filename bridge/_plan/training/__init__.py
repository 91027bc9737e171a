"""Carrying what a training run holds beside its weights: optimizer state, masks and labels."""
