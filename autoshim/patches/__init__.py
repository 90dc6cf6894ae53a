"""Fixes for what is not an op: saving, loading, autocast and the like. A policy names those that a backend needs.

A patch is a module with a function `install(installation)`. One that is peculiar to a backend is in its folder.
"""
