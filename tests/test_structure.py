"""Imports point one way, heavy ones stay where they belong, and the public surface is what the manual lists."""

import ast
import re
import subprocess
import sys
from collections import Counter
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ORDER = [
    {"core"},
    {"wire"},
    {"planner", "formats"},
    {"scheduler", "worker"},
    {"integrations", "cluster", "sizing", "advisor"},
    {"serving"},
    {"bench", "doctor"},
    {"cli"},
]
LEVELS = {package: level for level, packages in enumerate(ORDER) for package in packages}
PUBLIC = {
    "eplb": "EplbError LayoutError Plan Planner balance rebalance_experts split",
    "eplb.formats": "read_load",
    "eplb.scheduler": "EmbeddedScheduler get_manager_client run_scheduler start_scheduler",
    "eplb.worker": "TASK_DISPATCHER Balancer DynamicDispatcher Engine ExpertLoadCollector ExpertParallelLayer "
    "TaskPayload TaskType attach connect_to_schedule_manager construct_expert_info_transfer_pool "
    "expert_info_transfer_pool parse_module start_layout",
    "eplb.cluster": "group_options",
    "eplb.integrations.transformers": "load parallelize",
    "eplb.integrations.mindiesd": "DynamicDispatcher ExpertLoadCollector construct_expert_info_transfer_pool "
    "run_scheduler",
}


WORKER_ORDER = ["agree", "move", "record", "native"]
SOURCES = [path for folder in ("eplb", "scheduler", "worker") for path in (ROOT / folder).rglob("*.py")]


def package_of(path):
    parts = path.relative_to(ROOT).parts[:-1]
    return parts if parts[0] == "eplb" else ("eplb", *parts)


def imports(path):
    """Each dotted name that `path` takes from eplb."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (tuple(f"{prefix}{alias.name}".split(".")) for alias in node.names)
            yield from (name for name in names if name[0] == "eplb" and len(name) > 1)


def test_imports_point_one_way():
    wrong = []
    for path in SOURCES:
        own = package_of(path)
        for name in imports(path) if len(own) > 1 else []:
            upward = name[1] in LEVELS and LEVELS[name[1]] > LEVELS[own[1]]
            if own[1] == name[1] == "worker" and len(own) > 2 and name[2] in WORKER_ORDER:
                upward = WORKER_ORDER.index(name[2]) > WORKER_ORDER.index(own[2])
            if upward or {own[1], name[1]} == {"scheduler", "worker"}:
                wrong.append(f"{path.relative_to(ROOT)} imports {'.'.join(name)}")
    assert len(SOURCES) > 50
    assert not wrong


def test_no_package_reaches_into_another_packages_inner_modules():
    wrong = []
    for path in SOURCES:
        for name in imports(path):
            inner = next((index for index, part in enumerate(name) if part.startswith("_")), None)
            if inner is not None and package_of(path)[:inner] != name[:inner]:
                wrong.append(f"{path.relative_to(ROOT)} imports {'.'.join(name)}")
    assert not wrong


def test_nothing_lies_loose_and_every_package_is_installed():
    assert {path.name for path in (ROOT / "eplb").glob("*.py")} == {"__init__.py", "__main__.py"}
    listed = (ROOT / "pyproject.toml").read_text()
    assert not {name for name in (".".join(package_of(path)) for path in SOURCES) if f'    "{name}",' not in listed}


def test_one_class_name_means_one_thing():
    trees = (ast.parse(path.read_text()) for path in SOURCES if "mindiesd" not in path.parts)  # its names are given
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert not [name for name, count in names.items() if count > 1]


@pytest.mark.parametrize("name", ["eplb.tests", "eplb.eplb", "eplb.docs"])
def test_a_checkouts_other_folders_are_not_part_of_the_package(name):
    with pytest.raises(ModuleNotFoundError):
        import_module(name)


ATTACH = """
import torch, eplb.worker as w
layer = torch.nn.Module()
layer.dispatcher = w.DynamicDispatcher.shard({"w": torch.zeros(4, 2)}, rank=0, ranks=1)
layer.expert_load_collector = w.ExpertLoadCollector(4)
with w.attach(layer) as balancer:
    balancer.step()
"""


@pytest.mark.parametrize(
    ("program", "unwanted"),
    [
        ("import eplb, eplb.formats, eplb.scheduler; eplb.Planner", "torch"),
        ("import eplb.cli, contextlib\nwith contextlib.suppress(SystemExit): eplb.cli.main(['-h'])", "torch numba"),
        (ATTACH, "numba"),
    ],
    ids=["scheduler", "help", "attach"],
)
def test_heavy_libraries_load_only_where_needed(program, unwanted):
    listing = f"{program}\nimport sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", listing], capture_output=True, text=True, check=True).stdout.split()
    assert "eplb" in loaded
    assert not set(unwanted.split()) & set(loaded)


@pytest.mark.parametrize("module", PUBLIC)
def test_the_public_surface_is_what_the_manual_lists(module):
    assert sorted(import_module(module).__all__) == sorted(PUBLIC[module].split())
    manual = (ROOT / "docs" / "api.md").read_text()
    assert not [name for name in PUBLIC[module].split() if f"`{name}" not in manual]


def test_every_command_has_an_example(cli):
    from typer.main import get_command

    from eplb.cli._app import app

    cli("--help")
    commands = get_command(app).commands
    for words in [[name] for name in commands] + [["bench", name] for name in commands["bench"].commands]:
        status, out, _ = cli(*words, "--help")
        assert status == 0
        assert re.search(r"Examples?:", out), words


def test_links_in_the_manual_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())]
    assert links
    assert not [(page.name, link) for page, link in links if not (page.parent / link).exists()]
