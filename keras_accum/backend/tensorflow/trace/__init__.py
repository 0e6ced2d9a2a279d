"""The first phase: traces the large batch's step for any number of rows, and marks its blocks."""
