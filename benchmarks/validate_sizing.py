"""Set the predictions of `eplb size` beside published throughputs.

python benchmarks/validate_sizing.py          # the tables of docs/sizing-validation.md
python benchmarks/validate_sizing.py --fit    # the constants that the rows marked `fitted` give (needs scipy)
"""

import argparse
import math
import statistics
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import yaml

from eplb.core._config import ModelConfig
from eplb.core._model import model_of
from eplb.sizing import _imbalance
from eplb.sizing._device import read_device
from eplb.sizing._estimate import ExpertWork, estimate, tokens_per_request
from eplb.sizing._parallel import Deployment, Parallel
from eplb.sizing._ratio import devices_needed
from eplb.sizing._settings import Settings, choose_precision

PUBLISHED = yaml.safe_load(Path(__file__).with_name("published_results.yaml").read_text())
DEEPSEEK_V3, KIMI_K2, QWEN3_30B = (
    model_of(ModelConfig(config, name))
    for name, config in yaml.safe_load(Path(__file__).with_name("published_models.yaml").read_text()).items()
)
MODELS = {model.name: model for model in (DEEPSEEK_V3, KIMI_K2, QWEN3_30B)}

# Seven rows cannot pin seven constants, so each is drawn weakly to a plausible value: (that value, least, most).
PRIORS = {
    ("hopper", "vector"): (0.5, 0.1, 0.9),
    ("hopper", "kernel_us"): (5, 1, 30),
    ("hopper", "overlap"): (0.7, 0.1, 1),
    ("ascend", "vector"): (0.5, 0.1, 0.9),
    ("ascend", "kernel_us"): (5, 1, 30),
    ("ascend", "overlap"): (0.7, 0.1, 1),
    ("both", "prefill_drift"): (0.4, 0.01, 2),
}
PRIOR_WEIGHT = 0.05

profile = cache(read_device)


def price(row, constants=None, overlap="auto"):
    """The estimate for a published row, with the shipped constants unless others are given."""
    model, device, constants = MODELS[row.get("model", "DeepSeek-V3")], profile(row["device"]), constants or {}
    family = "hopper" if device.name.startswith("h") else "ascend"
    device = replace(device, **{name: value for (owner, name), value in constants.items() if owner == family})
    settings = Settings(
        row["input"],
        row.get("output", 1),
        choose_precision(model, None, None, row.get("attention", "DISABLED")),
        max_batched_tokens=16384,
        acceptance=tuple(row.get("acceptance", ())),
        hit_rate=row.get("hit_rate", 0),
        overlap=overlap,
    )
    parallel = Parallel(row["devices"], row.get("tp", 1), row.get("ep", row["devices"]))
    drifts = constants.get(("both", "prefill_drift"), _imbalance.PREFILL_DRIFT), _imbalance.DECODE_DRIFT
    excess = [0 if row.get("balance") == 1 else _imbalance.drift_excess(model, parallel.ep, d) for d in drifts]
    experts = ExpertWork(row.get("spare_slots", 0), *excess)
    return estimate(Deployment(model, device, settings, parallel), row["phase"], np.array(row["batch"]), experts)


def predict(row, constants=None, overlap="auto"):
    return float(price(row, constants, overlap).tokens_per_s) / row["devices"]


def error(row):
    return predict(row) / row["published"] - 1


def rows(role):
    return [row for row in PUBLISHED["rows"] if row["role"] == role]


def fit():
    from scipy.optimize import least_squares

    start, least, most = np.log(list(PRIORS.values())).T

    def residuals(logs):
        constants = dict(zip(PRIORS, np.exp(logs), strict=True))
        misses = [math.log(predict(row, constants) / row["published"]) for row in rows("fitted")]
        return [*misses, *PRIOR_WEIGHT * (logs - start)]

    return dict(zip(PRIORS, np.exp(least_squares(residuals, start, bounds=(least, most)).x), strict=True))


def table(role):
    lines = ["| Result | Layout | Published | Predicted | Error |", "|---|---|--:|--:|--:|"]
    for row in rows(role):
        layout = f"{row['devices']} {row['device']}, batch {row['batch']}"
        lines.append(
            f"| {row['name']} | {layout} | {row['published']:,.0f} | {predict(row):,.0f} | {error(row):+.0%} |"
        )
    errors = [abs(error(row)) for row in rows(role)]
    return "\n".join([*lines, "", f"Median error {statistics.median(errors):.0%}, worst {max(errors):.0%}."])


def deepseek_nodes():
    """The nodes that DeepSeek's daily 608B input and 168B output tokens need at its stated rates per node."""
    lengths = 60_800, 16_800  # only their ratio is published; these are so long that the first token does not count
    prefill = {"num_devices": 32, "requests_per_s": 4 * 73_700 / tokens_per_request("prefill", *lengths)}
    decode = {"num_devices": 144, "requests_per_s": 18 * 14_800 / tokens_per_request("decode", *lengths)}
    return devices_needed(608e9 / 86_400 / lengths[0], prefill, decode) / 8


def other_checks():
    named = {row["name"]: row for row in PUBLISHED["rows"]}

    def overlap(name, **changes):
        row = named[name] | changes
        return f"{predict(row, overlap='on') / predict(row, overlap='off') - 1:+.0%}"

    return f"""| Check | Published | Predicted |
|---|--:|--:|
| DeepSeek's mean nodes, from its stated rates | 226.75 | {deepseek_nodes():.1f} |
| SGLang two-batch overlap, prefill | +27% to +35% | {overlap("SGLang prefill 4K")} |
| SGLang two-batch overlap, decode batch 256 | +25.5% | {overlap("SGLang decode")} |
| SGLang two-batch overlap, decode batch 32 | -27% | {overlap("SGLang decode", batch=32)} |"""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fit", action="store_true")
    if parser.parse_args().fit:
        for (family, name), value in fit().items():
            print(f"{family} {name}: {value:.3g}")
    else:
        for role in dict.fromkeys(row["role"] for row in PUBLISHED["rows"]):
            print(f"{role.capitalize()}:\n\n{table(role)}\n")
        print(other_checks())
