"""The ways to serve a call other than the backend's own kernel. None of them names a backend.

An on-device route is a function `plan(call, rule)` that returns a kernel for calls like this one. Either of the two
raises `Unservable` if the route cannot serve the call.
"""

from autoshim.routing.routes import cast, cpu, reshape, rewrite

ON_DEVICE = {"rewrite": rewrite.plan, "reshape": reshape.plan, "cast": cast.plan}

__all__ = ["ON_DEVICE", "cpu"]
