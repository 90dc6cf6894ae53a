"""Writing the narrowest rules that fix a failed call.

A `Search` runs `variants` of the call in a worker. `fit` finds causes: sets of `predicates` that separate the failing
calls from the passing ones. `rules` gives each cause a route, and checks that the route fixes it.
"""
