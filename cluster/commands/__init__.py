"""The subcommands of `affix`. Each offers `add_arguments(parser)` and `run(args)`."""
