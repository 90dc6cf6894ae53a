"""Registering Python kernels for ops, and calling the kernels that they replace. Only this package registers any."""
