"""Bytes in and out: opening, decompressing, scratch space and the cache."""
