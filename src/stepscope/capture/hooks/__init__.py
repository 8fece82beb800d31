"""Hooks into the frameworks that a program uses."""
