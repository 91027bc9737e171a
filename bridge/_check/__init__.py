"""Whether two graphs are one function under a plan. It trusts nothing but those three."""
