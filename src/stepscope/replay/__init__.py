"""The dependency graph of a job, and its simulation."""
