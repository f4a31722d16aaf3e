"""Makes `python -m fedloom` do the same as the `fedloom` command."""

from .cli.main import main

if __name__ == "__main__":
    main()
