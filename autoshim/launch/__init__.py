"""Running an unedited program with the shim on in each of its Python processes.

`process` starts the program with `startup/sitecustomize.py` on PYTHONPATH and a `Job` in the environment. Each process
that imports torch then keeps a `journal` of its costs in the job's folder, from which the command makes one report.
"""
