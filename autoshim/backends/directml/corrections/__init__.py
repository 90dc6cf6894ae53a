"""Formulas for DirectML alone, which correct one of the plugin's kernels or take fewer kernels than it does."""
