"""The second phase: turns each traced op into nodes, by the rule for its type."""
