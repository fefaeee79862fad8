"""Private: the performance model and search behind `eplb size`."""

from eplb.sizing._device import DeviceProfile, device_names, read_device
from eplb.sizing._engine import choose_engine
from eplb.sizing._imbalance import RecordedLoad
from eplb.sizing._instance import Instance, Priced, devices_saved, wake_cost
from eplb.sizing._parallel import Sizes
from eplb.sizing._plot import check_plot, write_plot
from eplb.sizing._ratio import pair_rows
from eplb.sizing._refusals import check_engine
from eplb.sizing._report import print_result, result_of, write_csv
from eplb.sizing._search import Question, search
from eplb.sizing._settings import Phase, Settings, choose_precision, require

__all__ = [
    "DeviceProfile",
    "Instance",
    "Phase",
    "Priced",
    "Question",
    "RecordedLoad",
    "Settings",
    "Sizes",
    "check_engine",
    "check_plot",
    "choose_engine",
    "choose_precision",
    "device_names",
    "devices_saved",
    "pair_rows",
    "print_result",
    "read_device",
    "require",
    "result_of",
    "search",
    "wake_cost",
    "write_csv",
    "write_plot",
]
