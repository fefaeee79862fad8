"""The options of `attach` that a balancer keeps. The plug-ins read the same ones from variables."""

from typing import Annotated, Literal

from pydantic import AfterValidator

from eplb.core.options import OptionSet, number, option
from eplb.wire import check_job_name

SOURCES = ("auto", "host", "peer")


class MoveOptions(OptionSet):
    interval: int = number(64, 1)
    vote_every: int = number(32, 1)
    source: Literal["auto", "host", "peer"] = option("auto", "auto, host or peer")
    staging_bytes: int | None = number(None, 1)
    checksum: bool = option(False, "1 or 0")
    timeout: float = option(120.0, "seconds, above 0 and at most a million", gt=0, le=1e6)


class AttachOptions(MoveOptions):
    scheduler: str | tuple[str, int] | None = option(None, "HOST:PORT")
    auth_key: str | bytes | None = option(None, "text or bytes", repr=False)
    job: Annotated[str, AfterValidator(check_job_name)] = option("default", "a name")
    tls_ca: str | None = option(None, "the name of a file")
    nodes: int = number(1, 1)
    groups: int = number(1, 1)
    replicas: Literal["refuse", "warn", "fill"] = option("refuse", "refuse or fill")  # "warn" refuses too
