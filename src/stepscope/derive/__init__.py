"""Columns that follow from any producer's tables, computed once and cached."""
