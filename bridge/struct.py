"""Frozen dataclasses that are pytrees."""

from bridge._authoring.dataclass import PyTreeNode, dataclass, field

__all__ = ["PyTreeNode", "dataclass", "field"]
