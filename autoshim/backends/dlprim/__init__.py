"""pytorch_dlprim, the OpenCL backend. Its policy names the patches here."""
