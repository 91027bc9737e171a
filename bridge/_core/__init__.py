"""Paths, selection, the model and the backend protocol. Knows no framework."""
