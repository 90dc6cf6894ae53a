"""Patches that only torch-directml needs. A policy names them `directml.<module>`."""
