"""The ways to serve a call other than the backend's own kernel. None of them names a backend.

An on-device route has a function `plan` that returns a kernel for the calls with one key. The function or the kernel
raises `Unservable` to decline a call.
"""
