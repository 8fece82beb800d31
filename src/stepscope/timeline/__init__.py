"""What the timeline draws, and answers about it. Times here count from `SliceIndex.zero`, so a double holds them."""
