"""Run the doctor, the device tests and the benchmarks on one GPU or NPU, from a checkout and with nothing installed.

python3 tests/device_check.py [--device cuda|npu] [--report FILE] [--wheels FOLDER]
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_MACHINE = """
import importlib.util, sys
kind = sys.argv[1]
needed = "torch numpy numba msgpack pydantic typer rich psutil yaml safetensors prometheus_client".split()
needed += ["torch_npu"] if kind == "npu" else ["triton", "pytest", "pytest_timeout", "hypothesis"]
missing = [name for name in needed if not importlib.util.find_spec(name)]
print("Python", sys.version)
if missing:
    sys.exit(f"Missing: {', '.join(missing)}. Bring their wheels in .whl/.")
import torch
if kind == "npu":
    import torch_npu
print("torch", torch.__version__, "on", getattr(torch, kind).get_device_name(0))
"""
# Without a device the tests would skip, which must not read as a pass.
_TESTS = """
import sys, pytest, torch
torch.zeros(1, device="cuda")
sys.exit(pytest.main(["-q", "-rs", "-p", "no:cacheprovider", "-m", "gpu", "tests/worker/test_gpu.py"]))
"""


def steps_for(kind):
    """The Triton kernels and their tests are CUDA's alone. On an NPU the doctor checks graphs and streams."""
    only_cuda = {"tests": ["-c", _TESTS], "kernels": ["benchmarks/route_kernels.py"]}
    return {
        "machine": ["-c", _MACHINE, kind],
        "doctor": ["-m", "eplb", "doctor", "--device", kind],
        **(only_cuda if kind == "cuda" else {}),
        "overhead": ["-m", "eplb", "bench", "overhead", "--device", kind, "--rounds", "5"],
    }


def run_step(words, environment, seconds):
    """Returns the verdict and the output."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        step = subprocess.Popen([sys.executable, *words], cwd=ROOT, env=environment, start_new_session=True, **streams)
        try:
            verdict = f"failed with status {step.returncode}" if step.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = f"stopped after {seconds:g} s"
        finally:
            with contextlib.suppress(ProcessLookupError):  # its ranks would hold the device
                os.killpg(step.pid, signal.SIGKILL)
            step.wait()
        output.seek(0)
        return verdict, output.read()


def check(steps, report, wheels, seconds):
    """Returns whether all passed. The report is written after each step, in case the machine goes away."""
    summary, details = {}, []
    report.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as packages:
        for wheel in wheels.glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(packages)
        path = os.pathsep.join(filter(None, [str(ROOT), packages, os.environ.get("PYTHONPATH")]))
        for name, words in steps.items():
            began = time.monotonic()
            summary[name], output = run_step(words, os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}, seconds)
            details.append(f"\n== {name}: {summary[name]} ({time.monotonic() - began:.0f} s)\n{output}")
            print(details[-1], end="", flush=True)
            verdicts = "".join(f"{each}: {summary.get(each, 'not run')}\n" for each in steps)
            report.write_text(verdicts + "".join(details))
    print(f"\n{verdicts}The report is in {report}")
    return set(summary.values()) == {"passed"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    usual = "npu" if importlib.util.find_spec("torch_npu") else "cuda"
    parser.add_argument("--device", choices=("cuda", "npu"), default=usual, help="npu where torch_npu is installed")
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "device-check.txt")
    parser.add_argument("--wheels", type=Path, default=ROOT / ".whl", help="of packages that this Python lacks")
    parser.add_argument("--seconds", type=float, default=300, help="after which a step is stopped")
    parser.add_argument("--step", action="append", choices=steps_for("cuda"), help="run only this one; may be repeated")
    given = parser.parse_args()
    steps = steps_for(given.device)
    if lacking := set(given.step or ()) - steps.keys():
        parser.error(f"the step {min(lacking)} needs CUDA. On an NPU, choose from {', '.join(steps)}.")
    chosen = {name: steps[name] for name in given.step or steps}
    sys.exit(not check(chosen, given.report, given.wheels, given.seconds))
