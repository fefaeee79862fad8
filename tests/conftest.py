import os
import tempfile

import pytest
from hypothesis import settings

# Ranks are processes, so more threads in each would only fight over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
# torch makes this folder on import. Without a fixed place, it would count as a file that a command left behind.
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", os.path.join(tempfile.gettempdir(), f"torchinductor_{os.getuid()}"))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def cli(capsys):
    """Run `eplb ARGS` in this process; returns (exit status, standard output, standard error)."""
    from eplb.cli import main

    def run(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(arg) for arg in args])
        return (stopped.value.code, *capsys.readouterr())

    return run
