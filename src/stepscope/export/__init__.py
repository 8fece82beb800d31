"""Traces written out for other tools: Chrome JSON, folded stacks and Parquet."""
