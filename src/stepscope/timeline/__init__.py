"""What the timeline draws, and answers about it. Times here count from `Index.zero`, so a double holds them."""
