"""PyTorch's operators: an op's `schema`, one `call` of it, and the `families` of ops that behave alike."""

from autoshim.ops.schema import Op, Parameter, family, family_names, family_of, find, forget, get

__all__ = ["Op", "Parameter", "family", "family_names", "family_of", "find", "forget", "get"]
