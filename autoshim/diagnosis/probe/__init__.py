"""Measures a device against the CPU on PyTorch's own operator samples, and writes the rules that fix it."""
