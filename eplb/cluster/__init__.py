"""Cluster files, launch and network priorities."""

from eplb.cluster._children import Children as Children
from eplb.cluster._deployment import deploy as deploy, placeholders as placeholders
from eplb.cluster._file import Cluster as Cluster, locate as locate, read_cluster as read_cluster
from eplb.cluster._hosts import (
    given_index as given_index,
    identify as identify,
    look_up as look_up,
    name_hosts as name_hosts,
)
from eplb.cluster._launch import (
    Node as Node,
    Stopped as Stopped,
    auth_key as auth_key,
    stopping_on_signals as stopping_on_signals,
)
from eplb.cluster._priorities import (
    LEVELS as LEVELS,
    format_schedule as format_schedule,
    group_options,
    level_values as level_values,
    parse_schedule as parse_schedule,
    priorities as priorities,
)
from eplb.cluster._queues import Topology as Topology, assign as assign
from eplb.cluster._ray import ACCELERATORS as ACCELERATORS, connected as connected, reserved as reserved
from eplb.cluster._section import Section as Section, read_text as read_text
from eplb.cluster._summary import (
    client_lines as client_lines,
    process_lines as process_lines,
    secrets_of as secrets_of,
    summarise as summarise,
)
from eplb.cluster._traffic import Parallelism as Parallelism, Workload as Workload, derive_domains as derive_domains

# Public. The other names above are for eplb's own packages.
__all__ = ["group_options"]
