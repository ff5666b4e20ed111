"""`python -m hchunk`."""

from hchunk.cli import main

if __name__ == "__main__":
    main()
