"""`python -m jaxdist` is the `jaxdist` command."""

from jaxdist.cli.main import main

if __name__ == "__main__":
    main()
