"""Repeating a call in a worker process, since the backend may abort."""
