"""The daemon that turns the ranks' reports into plans. Never imports torch."""

from eplb.scheduler._daemon import Daemon as Daemon, prepare_process as prepare_process, run_scheduler, serve as serve
from eplb.scheduler._embedded import EmbeddedScheduler, start_scheduler
from eplb.scheduler._flags import merge_flags as merge_flags, read_options as read_options
from eplb.scheduler._jobs import UnsavedError as UnsavedError
from eplb.scheduler._logs import set_up_logging as set_up_logging
from eplb.scheduler._options import Options as Options, option_names as option_names, rank_list as rank_list
from eplb.wire import get_manager_client

# Public. The other names above are for eplb's own packages.
__all__ = ["EmbeddedScheduler", "get_manager_client", "run_scheduler", "start_scheduler"]
