"""Takes a batch from `fit` to an update, on any backend.

`mixin` hands each of Keras's calls to a `Training`. Its `Runner` asks `paths.choose` which way the
batch goes: into the `Stream`, or by way of the `Holder` or directly to a `LargeBatch`, which runs
it on the backend's plan.
"""
