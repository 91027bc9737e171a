"""Parameters as objects."""

from bridge._core.param import BaseParam, Param, ParamCache, ParamDict, get, set

__all__ = ["BaseParam", "Param", "ParamCache", "ParamDict", "get", "set"]
