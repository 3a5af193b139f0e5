"""The built-in recipes. Every file here is discovered automatically."""
