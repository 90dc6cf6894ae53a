"""OpenCL kernels of our own, which work on the backend's buffers. They need pyopencl.

To add one, write a planner under `@kernel` in the fitting module. `planning.py` says what a planner is, and
`template.py` what a kernel's body can use.
"""
