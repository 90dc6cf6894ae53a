"""Putting a Python kernel on an op, and reaching the kernel beneath it. Nothing else registers with the dispatcher."""
