"""The exceptions that autoshim raises."""


class AutoshimError(RuntimeError):
    """The base of every error that autoshim itself raises."""


class PolicyError(AutoshimError, ValueError):
    """A policy cannot be read, or says something that makes no sense."""


class StrictError(AutoshimError):
    """A call would have gone to the CPU under `strict`."""


class BudgetError(AutoshimError, AssertionError):
    """A profiled region made more CPU calls, or copied more bytes to the CPU, than its budget allows."""


class DeviceIndexError(AutoshimError, IndexError):
    """An index on the device was out of range. The CPU raises IndexError for some ops, and RuntimeError for others."""


class Unservable(Exception):
    """A route cannot serve this call, so the router should try the next. It never reaches the program."""
