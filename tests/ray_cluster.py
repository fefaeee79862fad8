"""A real Ray cluster on this machine. Run as a script with its nodes' addresses, it lives until its input closes."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from unittest import mock

ENVIRONMENT = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "only-for-tests"}
# Ray binds to loopback only on a node at 127.0.0.1, so nodes with other addresses get a network of their own.
ISOLATED = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-")


@contextmanager
def ray_cluster(*nodes, python=sys.executable, gpus=0, **variables):
    """Yields the head's address and the id of the process that owns every node. The GPUs are only a number."""
    command = [*(() if set(nodes) == {"127.0.0.1"} else ISOLATED), python, __file__, str(gpus), *nodes]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, env=os.environ | ENVIRONMENT | variables) as owner:
        address = owner.stdout.readline().strip()
        assert address, "Ray did not start"
        yield address, owner.pid


if __name__ == "__main__":
    from eplb.cluster._ray import loopback_ray

    any_gpus = "ray._private.accelerators.NvidiaGPUAcceleratorManager.get_current_process_visible_accelerator_ids"
    with loopback_ray(), mock.patch(any_gpus, lambda: None), tempfile.TemporaryDirectory(dir="/tmp") as folder:
        from ray.cluster_utils import Cluster

        os.environ["RAY_TMPDIR"] = folder
        cluster, gpus = Cluster(), int(sys.argv[1])
        try:
            for node in sys.argv[2:]:
                cluster.add_node(node_ip_address=node, num_cpus=2 + gpus, num_gpus=gpus, object_store_memory=100 << 20)
            print(cluster.address, flush=True)
            sys.stdin.read()
        finally:
            cluster.shutdown()
