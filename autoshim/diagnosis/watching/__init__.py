"""Watching a program's calls from inside its own process."""
