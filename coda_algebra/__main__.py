"""`python -m coda_algebra` is the `coda-algebra` command."""

from coda_algebra.cli import main

if __name__ == "__main__":
    main(prog_name="coda-algebra")
