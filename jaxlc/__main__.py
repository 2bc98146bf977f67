"""`python -m jaxlc` is the `jaxlc` command."""

from jaxlc.cli.main import main

if __name__ == "__main__":
    main()
