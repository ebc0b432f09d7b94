"""One log format for every process of a server."""

import logging


def configure_logging(level: str) -> None:
    logger = logging.getLogger("affix")
    logger.setLevel(level.upper())
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s %(message)s"))
        logger.addHandler(handler)
        logger.propagate = False
