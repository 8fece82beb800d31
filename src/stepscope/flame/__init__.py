"""Call stacks as a tree, for flame graphs and folded stacks."""
