"""Finds and loads traces, and runs an analysis over them on threads, processes or Dask."""
