"""Recording and timing. The only place that imports torch, and only when called."""
