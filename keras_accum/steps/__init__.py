"""The steps that `fit`, `evaluate` and `predict` call. A batch passes through them downwards.

fitting    the functions that Keras calls, and each epoch's end
split      with `micro_batch_size`: to `plan`, by way of `auto` and `planned`, or to `plain`
across     with the other options: `diagnosis` once, then `own` or Keras's step
plain      the loop for a step that has no plan
weighted   what `across` and `plain` share: weighing a micro-batch by watching its losses
"""
