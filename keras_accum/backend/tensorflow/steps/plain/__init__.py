"""The plain loop, which split mode falls back on for a step that has no plan."""
