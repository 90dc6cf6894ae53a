"""The policy table: which calls a backend gets wrong, and what to do about each. It is data, and runs no code."""

from autoshim.policy.model import ROUTES, Patch, Policy, Rule, StandIn
from autoshim.policy.sources import load
from autoshim.policy.writer import to_toml

__all__ = ["ROUTES", "Patch", "Policy", "Rule", "StandIn", "load", "to_toml"]
