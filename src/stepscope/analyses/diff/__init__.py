"""Two sets of recordings compared: by how much the step changed, how surely, and why."""
