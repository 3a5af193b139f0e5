"""Reads releases: what a registry has, which one to pull, and how two differ."""
