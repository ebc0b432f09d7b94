"""`python -m affix.cluster` is the `affix` command."""

from affix.cluster.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
