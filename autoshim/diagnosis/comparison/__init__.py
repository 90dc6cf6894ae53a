"""Comparing a device's results with the CPU's."""
