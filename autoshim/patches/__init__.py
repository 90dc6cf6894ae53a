"""Fixes for features other than ops, such as saving, loading and autocast. A policy names those that a backend needs.

A patch is a module with a function `install(installation)`. A patch for just one backend is in that backend's folder.
"""
