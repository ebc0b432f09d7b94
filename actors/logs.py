"""One log format for every process of a server."""

import logging
import sys


def configure_logging(level: str) -> None:
    logger = logging.getLogger("affix")
    logger.setLevel(level.upper())
    if not logger.handlers:
        # In a replica, Serve has pointed sys.stderr at a log file of its own.
        handler = logging.StreamHandler(sys.__stderr__)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s %(message)s"))
        logger.addHandler(handler)
        logger.propagate = False
