"""`eplb bench transfer`: from the ranks' times to rows, medians and files."""

import copy
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import yaml

from eplb.bench._transfer_shape import Shape
from eplb.cluster import Section, read_text
from eplb.core import InvalidArgumentError
from eplb.formats import parse_yaml, reading, write_table
from eplb.serving import RankProcesses, RayRanks

OWN_BACKENDS = ("host", "peer")
STORAGES = ("SimpleStorage", "Yuanrong", "MooncakeStore")
RATES = ("put", "get", "total", "copy")


@dataclass(frozen=True)
class RankPlaces:
    on_ray: bool = False
    address: str | None = None
    writer: str | None = None
    reader: str | None = None


@dataclass
class Benchmark:
    shape: Shape
    backends: list[str]
    queue_config: dict[str, Any]
    device: str
    iterations: int
    warmup: int
    timeout: float
    rows: list[dict[str, Any]] = field(default_factory=list)

    def run(self, placement: RankPlaces, finished_row: Callable[[], None]) -> None:
        settings = {name: getattr(self, name) for name in ("backends", "device", "iterations", "warmup", "timeout")}
        config = copy.deepcopy(self.queue_config)
        simple = config.setdefault("backend", {}).setdefault("SimpleStorage", {})
        simple["total_storage_size"] = self.shape.samples * (self.iterations + self.warmup)
        settings["transfer_queue"] = config
        ranks: RayRanks | RankProcesses = RankProcesses(2, "cpu")  # over gloo, so they can share a device
        if placement.on_ray:
            # For a private Ray: TransferQueue's actors each claim a core, and deleted objects are freed late.
            spare_cpus = 1 + simple.get("num_data_storage_units", 2) if set(self.backends) & set(STORAGES) else 0
            store_bytes = 2 * self.shape.nbytes(self.device) if "ray" in self.backends else 0
            nodes = [placement.writer, placement.reader or placement.writer]
            ranks = RayRanks(placement.address, self.device, nodes, spare_cpus, store_bytes)

        def record(times: dict[str, Any]) -> None:
            self.rows.append(self._row(times, ranks.hosts if isinstance(ranks, RayRanks) else ["local"] * 2))
            finished_row()

        with ranks:
            ranks.run("eplb.bench._transfer_rank:measure", {"shape": asdict(self.shape), "settings": settings}, record)

    def _row(self, times: dict[str, Any], nodes: list[str]) -> dict[str, Any]:
        """TransferQueue's own columns first."""
        gigabytes, mooncake = times["bytes"] / 1e9, self.queue_config.get("backend", {}).get("MooncakeStore", {})
        return {
            "backend": times["backend"],
            "device": self.device,
            "total_data_size_gb": gigabytes,
            "put_time": times["put"],
            "get_time": times["get"],
            "put_gbit_per_sec": 8 * gigabytes / times["put"],
            "get_gbit_per_sec": 8 * gigabytes / times["get"],
            "total_gbit_per_sec": 16 * gigabytes / (times["put"] + times["get"]),
            "use_gdr": times["backend"] == "MooncakeStore" and bool(mooncake.get("use_gdr")),
            "copy_gbit_per_sec": 8 * gigabytes / times["copy"],
            "list_time": times["list"],
            "delete_time": times["delete"],
            "iteration": times["iteration"],
            "payload": self.shape.kind,
            "global_batch_size": self.shape.samples,
            "field_num": self.shape.fields,
            "seq_len": self.shape.seq_len,
            "writer_node": nodes[0],
            "reader_node": nodes[1],
        }

    def results(self) -> list[dict[str, Any]]:
        """For each back end that has rows, the median and the range of each rate and time."""
        results = []
        for backend in self.backends:
            if rows := [row for row in self.rows if row["backend"] == backend]:
                result: dict[str, Any] = {"backend": backend, "iterations": len(rows)}
                for column in (*(f"{rate}_gbit_per_sec" for rate in RATES), "list_time", "delete_time"):
                    values = [row[column] for row in rows]
                    result[column] = {"median": median(values), "min": min(values), "max": max(values)}
                result["get_over_copy"] = result["get_gbit_per_sec"]["median"] / result["copy_gbit_per_sec"]["median"]
                results.append(result)
        return results

    def write_csv(self, path: Path) -> None:
        write_table(path, self.rows)


def choose_backends(names: list[str], config_path: Path | None, on_ray: bool) -> tuple[list[str], dict[str, Any]]:
    """The back ends to time, with TransferQueue under its storage's name, and TransferQueue's settings."""
    storage, config = STORAGES[0], {}
    if config_path:
        with reading(config_path):
            root, _ = Section.read(config_path)
            chosen = root["backend"].get("storage_backend", storage)
            storage = _canonical(chosen.text(), STORAGES) or chosen.fail(f"expected one of {', '.join(STORAGES)}.")
            units = root["backend"].get("SimpleStorage").get("num_data_storage_units", 2).integer(1, 1024)
            # Read again, so that numbers and switches mean what they mean to TransferQueue.
            config = parse_yaml(read_text(config_path), yaml.SafeLoader)
            config["backend"] = {key: value for key, value in config["backend"].items() if value is not None}
            config["backend"].setdefault("SimpleStorage", {})["num_data_storage_units"] = units
    known = (*OWN_BACKENDS, "ray", "transferqueue", *STORAGES)
    wanted = [part for name in names for part in name.replace(",", " ").split()]
    backends = []
    for name in wanted or (["transferqueue"] if config_path else [*OWN_BACKENDS, *["ray"] * on_ray]):
        if (backend := _canonical(name, known)) is None:
            raise InvalidArgumentError(f"--backend is {name!r}; expected one of {', '.join(known)}.")
        backends.append(storage if backend == "transferqueue" else backend)
    storages = [backend for backend in dict.fromkeys(backends) if backend in STORAGES]
    if len(storages) > 1:
        raise InvalidArgumentError("TransferQueue runs one storage at a time. Name only one of them in --backend.")
    if config_path and not storages:
        raise InvalidArgumentError("--backend_config is for TransferQueue. Add transferqueue to --backend.")
    if storages:
        if find_spec("transfer_queue") is None:
            raise InvalidArgumentError(f"{storages[0]} needs eplb's `transferqueue` extra. Install it.")
        config.setdefault("backend", {})["storage_backend"] = storages[0]
    return list(dict.fromkeys(backends)), config


def _canonical(name: str, known: tuple[str, ...]) -> str | None:
    return next((choice for choice in known if choice.lower() == name.lower()), None)
