"""Formulas that correct one of pytorch_dlprim's kernels, or do without the gather that it lacks."""
