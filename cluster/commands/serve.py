"""`affix serve`."""

import argparse
import contextlib
import time

from affix.cluster.settings import Settings, add_arguments

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> None:
    settings = Settings.from_arguments(args)

    from affix.cluster.launch.server import running_server

    with running_server(settings), contextlib.suppress(KeyboardInterrupt):
        while True:
            time.sleep(3600)
