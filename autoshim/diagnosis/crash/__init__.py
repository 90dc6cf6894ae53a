"""Finding the call in which a process died."""
