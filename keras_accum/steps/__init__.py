"""The ways of running a step, and the parts that they share."""
