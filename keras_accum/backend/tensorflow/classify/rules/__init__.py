"""The rules, which say what each type of op does with rows. Each file holds one family.

A rule takes a `Call` and returns the op's results, or raises `Unproven`. To add one, give the op a
line in the table at the end of its family's file.
"""
