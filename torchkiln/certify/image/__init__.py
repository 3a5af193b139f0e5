"""The image checks: what runs the tests in tests/image/, and the fixtures that they get."""
