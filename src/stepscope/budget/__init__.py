"""Budgets: a file of limits, what each measures in a trace, and the verdict."""
