"""The code behind `bridge.context`, `bridge.struct` and `bridge.stateful`."""
