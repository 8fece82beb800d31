"""`load`, `Run` and `Result`: what Python users and every front call."""
