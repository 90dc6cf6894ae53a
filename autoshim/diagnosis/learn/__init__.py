"""Writing the narrowest rules that fix a failed call.

A `Search` runs `variants` of the call in a worker, `fit` finds the `predicates` that set the failures apart, and
`rules` gives each such cause a route and checks it.
"""
