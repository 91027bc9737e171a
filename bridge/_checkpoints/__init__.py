"""One module for each checkpoint format. They see only path-keyed arrays."""
