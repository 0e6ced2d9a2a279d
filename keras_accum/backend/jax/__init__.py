"""The JAX backend. A step there is a pure function, and its plan is another one.

`trace` gives a jaxpr, which `graph` flattens. `classify` finds a cut for each op, `schedule` puts
the ops into loops, and `emit` runs those, each as a `scan`. `planning` leads through these phases.
"""
