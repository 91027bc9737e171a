"""`port` and `compare`: capture, match, check and explain, in that order."""
