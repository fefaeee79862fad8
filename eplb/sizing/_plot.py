"""Throughput against latency, as the batch grows, for the best layouts."""

from importlib.util import find_spec
from pathlib import Path

from eplb.core import InvalidArgumentError, atomic_write, check_writable
from eplb.formats import plot_text
from eplb.sizing._batch import Row
from eplb.sizing._settings import Settings

_FORMATS = (".png", ".svg", ".pdf")
_LAYOUTS = 5


def check_plot(path: Path) -> None:
    """Fail before the search rather than after it."""
    if path.suffix.lower() not in _FORMATS:
        raise InvalidArgumentError(f"--plot {path} has no known ending. Choose from {', '.join(_FORMATS)}.")
    if find_spec("matplotlib") is None:
        raise InvalidArgumentError("--plot needs matplotlib: pip install 'eplb[report]'.")
    check_writable(path)


def write_plot(path: Path, rows: list[Row], settings: Settings) -> None:
    """`rows` are ranked and carry their `curve`."""
    from matplotlib.figure import Figure

    panels = [
        (phase, latency, limit)
        for phase in dict.fromkeys(row["phase"] for row in rows)
        for latency, limit, other in (("ttft", settings.ttft_ms, "decode"), ("tpot", settings.tpot_ms, "prefill"))
        if phase != other
    ]
    devices = list(dict.fromkeys(row["device"] for row in rows))
    figure = Figure(figsize=(6.5 * len(panels), 5), layout="constrained")
    for axes, (phase, latency, limit) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for device in devices:
            own = [row for row in rows if (row["phase"], row["device"]) == (phase, device)]
            for place, row in enumerate(own[: max(_LAYOUTS // len(devices), 1)]):
                label = plot_text(f"{device} {row['parallel']}")
                (line,) = axes.plot(*_points(row["curve"], latency), marker=".", label=label)
                if place == 0 and (slow := row.get("unbalanced_curve")):
                    axes.plot(*_points(slow, latency), "--", color=line.get_color(), label="the same, no balancing")
        if limit <= 1.5 * axes.get_xlim()[1]:
            axes.axvline(limit, color="grey", linestyle=":", label="limit")
        tokens = "Input" if phase == "prefill" else "Output"
        axes.set(title=phase.capitalize(), xlabel=f"{latency.upper()}, ms", ylabel=f"{tokens} tokens/s per device")
        axes.set(xlim=(0, None), ylim=(0, None))
        axes.legend(fontsize="small")
    with atomic_write(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower())


def _points(curve: list[Row], latency: str) -> tuple[list[float], list[float]]:
    return [row[f"{latency}_ms"] for row in curve], [row["tokens_per_s_per_device"] for row in curve]
