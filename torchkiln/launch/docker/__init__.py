"""Runs jobs on a Docker engine."""
