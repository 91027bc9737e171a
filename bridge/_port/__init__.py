"""Porting and comparing. Sees models only as functions of arrays."""
