"""Nsight Systems: its SQLite exports."""
