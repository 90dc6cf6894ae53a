"""Measurements of autoshim's speed. docs/benchmarks.md gives the commands and the results."""
