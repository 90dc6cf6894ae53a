"""The backends. `descriptors` lists them, `base` is their interface, and each has a folder for its own code."""
