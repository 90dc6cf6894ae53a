"""The ways to serve a call other than the backend's own kernel. None of them names a backend.

A route is a function `serve(call, rule, reroute)` that returns what the op would, or raises `Unservable`.
"""

from autoshim.routing.routes import cast, cpu, reshape, rewrite

ON_DEVICE = {"rewrite": rewrite.serve, "reshape": reshape.serve, "cast": cast.serve}

__all__ = ["ON_DEVICE", "cpu"]
