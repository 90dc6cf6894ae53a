"""Finding out what a backend gets wrong, and writing the rules that fix it."""
