"""One backend for each framework. They import the core, and never each other."""
