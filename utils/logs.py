"""One log format for every process of a server."""

import json
import logging
import sys
from datetime import UTC, datetime


class JsonFormatter(logging.Formatter):
    """An object a line. What is logged with `extra={"facts": ...}` becomes fields of it."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
            **getattr(record, "facts", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def configure_logging(level: str, format: str = "text") -> None:
    logger = logging.getLogger("affix")
    logger.setLevel(level.upper())
    if not logger.handlers:
        # In a replica, Serve has pointed sys.stderr at a log file of its own.
        handler = logging.StreamHandler(sys.__stderr__)
        text = logging.Formatter("%(asctime)s %(levelname)s %(name)s %(message)s")
        handler.setFormatter(JsonFormatter() if format == "json" else text)
        logger.addHandler(handler)
        logger.propagate = False
