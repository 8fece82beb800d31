"""DuckDB queries over the documented tables."""
