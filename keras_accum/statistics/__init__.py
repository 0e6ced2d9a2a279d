"""Moments: their arithmetic, their capture from layers, and their way into moving statistics."""
