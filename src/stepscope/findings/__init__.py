"""Findings: why a step is slow, where in the code, and what to do about it."""
