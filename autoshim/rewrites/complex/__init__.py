"""Formulas for complex numbers, from ops on real ones.

A call with a complex operand or result uses only these formulas.
"""
