"""Reads what users write, and says where and why it is wrong."""
