"""The lesser path of split mode, for a step that runs eagerly or cannot be traced."""
