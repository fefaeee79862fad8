import csv
import json

import pytest
import torch
from model_configs import DEEPSEEK_V3, QWEN3_30B, write_config

from eplb.bench._transfer_payload import Payload, digest
from eplb.bench._transfer_shape import Shape
from eplb.formats._bandwidth import parse_bandwidth
from eplb.models._model import read_model
from eplb.serving._processes import RankProcesses

ORIGINAL_COLUMNS = (
    "backend,device,total_data_size_gb,put_time,get_time,put_gbit_per_sec,get_gbit_per_sec,total_gbit_per_sec,use_gdr"
)
# Runs in the ranks: they pretend to be on two hosts, and the fourth transfer between them loses a byte.
FAULTY = """
import itertools
from eplb.bench import _transfer_stores as stores
from eplb.bench._transfer_rank import measure

calls, get = itertools.count(), stores.PeerBackend.get

def lossy(self):
    if next(calls) == 3 and self.writes:
        self._stored[-1][0] ^= 1
    return get(self)

stores.PeerBackend.get = lossy
stores.find_hosts = lambda group: [0, 1]
"""


def test_rates_are_decimal_and_the_saved_bandwidth_is_the_median_get(cli, tmp_path):
    model = write_config(tmp_path, QWEN3_30B, hidden_size=64, moe_intermediate_size=32)
    table, saved = tmp_path / "rows.csv", tmp_path / "bandwidth.json"
    flags = ("--num_test_iterations", 3, "--output_csv", table, "--save-bandwidth", saved, "--json")
    status, out, _ = cli("bench", "transfer", "--model", model, *flags)
    assert status == 0 and table.read_text().startswith(ORIGINAL_COLUMNS)
    rows, size = list(csv.DictReader(table.read_text().splitlines())), 8 * read_model(model).expert_bytes
    assert [(row["backend"], row["iteration"]) for row in rows] == [(b, i) for b in ("host", "peer") for i in "012"]
    for row in rows:
        put, get = float(row["put_time"]), float(row["get_time"])
        assert float(row["put_gbit_per_sec"]) == pytest.approx(8 * size / put / 1e9)
        assert float(row["total_gbit_per_sec"]) == pytest.approx(16 * size / (put + get) / 1e9)
    assert parse_bandwidth(saved) == pytest.approx(size / sorted(float(row["get_time"]) for row in rows[:3])[1])
    rate = json.loads(out)["results"][1]["copy_gbit_per_sec"]
    assert 0 < rate["min"] <= rate["median"] <= rate["max"]


@pytest.mark.parametrize("flag", ["--output_csv", "--save-bandwidth"])
def test_the_models_config_is_not_overwritten(cli, tmp_path, flag):
    write_config(tmp_path, QWEN3_30B, hidden_size=64, moe_intermediate_size=32)
    before = (config := tmp_path / "config.json").read_bytes()
    status, _, err = cli("bench", "transfer", "--model", config, flag, config)
    assert config.read_bytes() == before
    assert status == 2 and "also an input" in err


def test_a_wrong_byte_fails_the_run_and_finished_rows_are_kept(cli, tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text(FAULTY)
    monkeypatch.syspath_prepend(tmp_path)
    run = RankProcesses.run
    monkeypatch.setattr(RankProcesses, "run", lambda self, entry, *rest: run(self, "faulty:measure", *rest))
    flags = ("--use_complex_case", "--global_batch_size", 5, "--field_num", 3, "--seq-len", 9)
    status, out, err = cli("bench", "transfer", *flags, "--output_csv", tmp_path / "rows.csv")
    assert status == 1 and "peer returned other bytes for the field string_0" in err and "host" in out
    rows = (tmp_path / "rows.csv").read_text().splitlines()[1:]
    assert [row.split(",")[0] for row in rows] == ["host"] * 4 + ["peer"]


@pytest.mark.parametrize(
    ("fields", "kinds"), [(1, "d"), (2, "dr"), (3, "drs"), (4, "ddrr"), (10, "ddddrrrrss")], ids=str
)
def test_a_mixed_payload_has_as_many_fields_as_asked_and_counts_them_all(fields, kinds):
    shape = Shape("mixed", 3, fields, 5)
    payload = Payload(shape, torch.device("cpu"))
    assert "".join(name[0] for name in payload.tensors) == kinds
    assert payload.nbytes == shape.nbytes("cpu") == sum({"d": 60, "r": 4 * (1 + 3 + 5), "s": 60}[k] for k in kinds)


def test_a_payload_is_seeded_and_its_digest_tells_samples_apart():
    first, second = (Payload(Shape("mixed", 4, 3, 8), torch.device("cpu")) for _ in range(2))
    for payload in (first, second):
        payload.fill(0)
    for name in first.tensors:
        checksums = digest(first.samples(name))
        assert checksums == digest(second.samples(name)) and len(set(checksums)) == 4


def test_experts_have_the_checkpoints_size_and_an_npu_gets_no_ragged_field(tmp_path):
    model = read_model(write_config(tmp_path, DEEPSEEK_V3))
    for bits in (4, 8, 16):
        shape = Shape("experts", 2, 2, model.hidden_size, model.expert_width, bits)
        assert shape.nbytes("cpu") == 2 * model.expert_bytes * bits // 8
    assert Shape("mixed", 4, 2, 8).tensors("npu")["ragged_0"] == ((4, 4), "float32")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--backend redis", "expected one of host"),
        ("--field_num 0", "--field_num"),
        ("--launcher local --backend ray", "only the host and peer"),
        ("--launcher local --worker_node_ip 127.0.0.1", "no nodes to choose"),
        ("--model m --use_complex_case", "--model sets the fields"),
        ("--backend_config {}/wrong.yaml", "backend.storage_backend: expected one of"),
        ("--backend_config {}/right.yaml --backend host", "--backend_config"),
        ("--output_csv {}/absent/rows.csv", "cannot write"),
    ],
)
def test_a_wrong_request_is_refused_before_anything_starts(cli, tmp_path, arguments, cause):
    (tmp_path / "wrong.yaml").write_text("backend: {storage_backend: Redis}")
    (tmp_path / "right.yaml").write_text("backend: {storage_backend: SimpleStorage}")
    status, _, err = cli("bench", "transfer", *arguments.format(tmp_path).split())
    assert status == 2 and cause in err
