from .leaving import exit_with


def main() -> int:
    from .cli import main as cli  # Its imports register exit handlers, which must come after ours.

    return cli.main()


exit_with(main)
