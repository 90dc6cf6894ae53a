"""Repeating a call in another process, which a backend may abort."""
