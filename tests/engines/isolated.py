"""Run a command where it can reach only loopback, with the engines' usage reports and address look-ups off.

python tests/engines/isolated.py COMMAND...
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

VARIABLES = {
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1"),
    # Without these, an engine connects to a public address to learn its own.
    **dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP", "HOST_IP"), "127.0.0.1"),
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
}
_SET_FLAGS, _UP = 0x8914, 0x1  # SIOCSIFFLAGS and IFF_UP; `ip` is not installed everywhere


def is_isolated():
    return all(os.environ.get(name) == value for name, value in VARIABLES.items())


def _unshare():
    """As root, or else as a user that may make namespaces."""
    for words in (["unshare", "--net"], ["unshare", "--map-root-user", "--net"]) if shutil.which("unshare") else ():
        if subprocess.run([*words, "true"], capture_output=True).returncode == 0:
            return words
    return None


def main(command):
    if command[0] == "--inside":
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        command = command[1:]
    elif unshare := _unshare():
        command = [*unshare, sys.executable, __file__, "--inside", *command]
    else:
        print("This user may not make a network namespace. The engines are only told to use loopback.", file=sys.stderr)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of an engine's processes compiles it anew
    os.execvpe(command[0], command, os.environ | VARIABLES)


if __name__ == "__main__":
    main(sys.argv[1:])
