"""Gives values to the kernels of `native/`, which compute nothing."""
