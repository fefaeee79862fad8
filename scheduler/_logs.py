"""The log of a scheduler that has a process to itself."""

import json
import logging
from datetime import datetime, timezone

from eplb.scheduler._options import Options

JOB_THREAD = "eplb-job-"  # followed by the job's name


class JsonFormatter(logging.Formatter):
    """One object a line, a traceback included."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.threadName and record.threadName.startswith(JOB_THREAD):
            entry["job"] = record.threadName.removeprefix(JOB_THREAD)
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def set_up_logging(options: Options, *, embedded: bool = False) -> None:
    """Log to standard error. An embedded scheduler shares the engine's, so it logs only warnings and names itself."""
    handler = logging.StreamHandler()
    if options.log_format == "json":
        handler.setFormatter(JsonFormatter())
        logging.captureWarnings(True)
    else:
        layout = "eplb scheduler: %(message)s" if embedded else "%(asctime)s %(levelname)s %(message)s"
        handler.setFormatter(logging.Formatter(layout))
    logging.basicConfig(handlers=[handler])
    usual = logging.WARNING if embedded else logging.INFO
    logging.getLogger("eplb").setLevel(logging.DEBUG if options.verbose else usual)
