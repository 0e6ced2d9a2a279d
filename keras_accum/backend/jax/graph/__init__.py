"""A traced step as a flat list of ops, and the ways in which its values can be cut."""
