"""The `recipes` command: `main` parses the arguments, and each subcommand has a module."""
