"""The last phase: writes a program into a graph, as loops on each replica."""
