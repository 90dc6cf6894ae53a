"""Patches that only pytorch_dlprim needs. A policy names them `dlprim.<module>`."""
