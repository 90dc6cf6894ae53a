"""Running an unedited program with the shim on in each of its Python processes.

`process` starts it with `startup/sitecustomize.py` on its path and a `Job` in its environment. Each process that
imports torch then keeps a `journal` of its costs in the job's folder, from which the command makes one report.
"""
