"""Formulas that call one of the plugin's own kernels, and correct what goes into it or comes out."""
