"""The front end for Linen and Haiku, whose layers learn their widths when they are first called."""
