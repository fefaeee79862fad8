"""Set the predictions of `eplb size` beside published throughputs: the tables of docs/sizing-validation.md.

python benchmarks/validate_sizing.py
"""

import json
import statistics
from pathlib import Path

from published_runs import ROWS, label, predict

from eplb.sizing._estimate import tokens_per_request
from eplb.sizing._ratio import devices_needed

PEER = json.loads(Path(__file__).with_name("peer_sizing.json").read_text())


def rows(together, *roles):
    return [row for row in ROWS if row["role"] in roles and (row["phase"] == "aggregated") == together]


def error(row, **changes):
    return predict(row, **changes) / row["published"] - 1


def spread(errors):
    """The median, the worst and the count."""
    sizes = [abs(each) for each in errors]
    return round(statistics.median(sizes), 2), round(max(sizes), 2), len(sizes)


def summary():
    together, fitted = rows(True, "held out"), rows(True, "fitted")
    answered = [row for row in together if label(row) in PEER]
    cases = {
        "One instance, no `--engine`": [error(row, engine=None) for row in together],
        "One instance, with `--engine`": map(error, together),
        "The same, on the runs that AIConfigurator answers": map(error, answered),
        "AIConfigurator 0.12.0 on those": [PEER[label(row)] / row["published"] - 1 for row in answered],
        "Prefill or decode instance": map(error, rows(False, "held out", "further")),
        "Fitted runs: one instance, with `--engine`": map(error, fitted),
        "Fitted runs: prefill or decode instance": map(error, rows(False, "fitted")),
    }
    lines = ["| Runs | Count | Median error | Worst |", "|---|--:|--:|--:|"]
    for name, errors in cases.items():
        median, worst, count = spread(errors)
        lines.append(f"| {name} | {count} | {median:.0%} | {worst:.0%} |")
    return "\n".join(lines)


def together_table(role):
    lines = ["| Run (input/output) | Published | eplb | With `--engine` | AIConfigurator |", "|---|--:|--:|--:|--:|"]
    for row in rows(True, role):
        peer = f"{PEER[label(row)] / row['published'] - 1:+.0%}" if label(row) in PEER else ""
        ours = f"{error(row, engine=None):+.0%} | {error(row):+.0%}"
        lines.append(f"| {label(row)} | {row['published']:,g} | {ours} | {peer} |")
    return "\n".join(lines)


def apart_table():
    lines = ["| Result | Layout | Published | Predicted | Error |", "|---|---|--:|--:|--:|"]
    for row in rows(False, "held out", "further"):
        name = f"{row['name']} decode, {row['engine']}" if "engine" in row else row["name"]
        layout = f"{row['devices']} {row['device']}, batch {row['batch']}"
        lines.append(f"| {name} | {layout} | {row['published']:,.0f} | {predict(row):,.0f} | {error(row):+.0%} |")
    return "\n".join(lines)


def deepseek_nodes():
    """The nodes that DeepSeek's daily 608B input and 168B output tokens need at its stated rates per node."""
    lengths = 60_800, 16_800  # only their ratio is published; these are so long that the first token does not count
    prefill = {"num_devices": 32, "requests_per_s": 4 * 73_700 / tokens_per_request("prefill", *lengths)}
    decode = {"num_devices": 144, "requests_per_s": 18 * 14_800 / tokens_per_request("decode", *lengths)}
    return devices_needed(608e9 / 86_400 / lengths[0], prefill, decode) / 8


def other_checks():
    named = {row["name"]: row for row in ROWS}

    def overlap(name, **changes):
        row = named[name] | changes
        return f"{predict(row, overlap='on') / predict(row, overlap='off') - 1:+.0%}"

    return f"""| Check | Published | Predicted |
|---|--:|--:|
| DeepSeek's mean nodes, from its stated rates | 226.75 | {deepseek_nodes():.1f} |
| SGLang two-batch overlap, prefill | +27% to +35% | {overlap("SGLang prefill 4K")} |
| SGLang two-batch overlap, decode batch 256 | +25.5% | {overlap("SGLang decode")} |
| SGLang two-batch overlap, decode batch 32 | -27% | {overlap("SGLang decode", batch=32)} |"""


def tables():
    return [summary(), together_table("held out"), together_table("faulty"), apart_table(), other_checks()]


if __name__ == "__main__":
    print(*tables(), sep="\n\n")
