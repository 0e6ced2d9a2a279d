"""The middle phases: places the nodes in loops, decides what is kept, and checks the plan."""
