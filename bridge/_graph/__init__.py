"""A model as a flat program: capture, normal form, index maps, repeats and evaluation."""
