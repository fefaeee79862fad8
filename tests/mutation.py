"""The share of small changes to the safety code that the tests notice.

    pip install cosmic-ray pytest-cov
    python tests/mutation.py

cosmic-ray makes the changes. Each is loaded in a forked process, so no file is edited, and meets the tests that run its
line, the quickest first.
"""

import argparse
import ast
import difflib
import gc
import importlib.machinery
import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

PARTS = {
    "vote": ["worker/_vote.py", "worker/_vote_io.py"],
    "migration": ["worker/_migration.py"],
    "staging": ["worker/_staging.py"],
    "decision": ["scheduler/_job.py", "scheduler/_pricing.py"],
}
_FILES = {
    "worker": "vote vote_rules migration agreement commits transfer paused regroup attach engine_protocol",
    "scheduler": "simulation job pricing traffic orders health",
}
TESTS = [f"tests/{folder}/test_{name}.py" for folder, names in _FILES.items() for name in names.split()]
ON_DEVICE = ["tests/worker/on_npu.py", "-m", "not slow"]  # needs a process of its own
# `is` in place of `==` means the same for small numbers and for constants.
_SAME_MEANING = re.compile(r"_(Eq_Is|NotEq_IsNot|Is_Eq|IsNot_NotEq)$")
_PYTEST = ["-q", "-x", "--tb=line", "-p", "no:cacheprovider", "-p", "no:cov", "-p", "no:xdist"]


class Mutant(NamedTuple):
    part: str
    path: str
    line: int
    source: str

    def __str__(self):
        changes = difflib.ndiff(Path(self.path).read_text().splitlines(), self.source.splitlines())
        return f"{self.path}:{self.line}: " + " ".join(" ".join(line.split()) for line in changes if line[0] in "+-")


def draw(part, count, seed):
    """Places are drawn evenly, and then one change for each. Otherwise most would swap arithmetic signs."""
    from cosmic_ray import plugins
    from cosmic_ray.ast import ast_nodes, get_ast
    from cosmic_ray.mutating import mutate_code

    names = sorted(name for name in plugins.operator_names() if not _SAME_MEANING.search(name))
    operators, places = [kind() for kind in map(plugins.get_operator, names) if not kind.arguments()], defaultdict(list)
    for path in PARTS[part]:
        source = Path(path).read_text()
        nodes, tree = list(ast_nodes(get_ast(source))), list(ast.walk(ast.parse(source)))
        types = [note for node in tree for key in ("annotation", "returns") if (note := getattr(node, key, None))]
        for operator in operators:
            for index, (at, _) in enumerate(place for node in nodes for place in operator.mutation_positions(node)):
                if not any((t.lineno, t.col_offset) <= at <= (t.end_lineno, t.end_col_offset) for t in types):
                    places[path, at].append(partial(mutate_code, source, operator, index))
    chance = random.Random(seed)
    chosen = chance.sample(sorted(places), min(count, len(places)))
    return [Mutant(part, path, at[0], chance.choice(places[path, at])()) for path, at in chosen]


def survey(folder):
    """Each test's seconds, and the tests that run each line."""
    import coverage

    command = [sys.executable, "-m", "pytest", "-q", "-n", "2", "--durations=0", "--durations-min=0", *TESTS]
    command += ["--cov=worker", "--cov=scheduler", "--cov-context=test", "--cov-report="]
    variables = {**os.environ, "COVERAGE_FILE": f"{folder}/coverage"}
    printed = subprocess.run(command, env=variables, capture_output=True, text=True).stdout
    if " failed" in printed.splitlines()[-1] or " passed" not in printed.splitlines()[-1]:
        sys.exit(f"the tests fail without any change:\n{printed[-3000:]}")
    seconds = {name: float(time) for time, name in re.findall(r"^([\d.]+)s call +(.+)$", printed, re.M)}
    data = coverage.CoverageData(f"{folder}/coverage")
    data.read()
    paths = [path for paths in PARTS.values() for path in paths]
    return seconds, {path: data.contexts_by_lineno(os.path.abspath(path)) for path in paths}


def fails(mutant, arguments, seconds):
    """A test that hangs has failed too."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] != 0
    import pytest

    loader, unchanged = importlib.machinery.SourceFileLoader, importlib.machinery.SourceFileLoader.get_code

    def get_code(self, name):
        return compile(mutant.source, self.path, "exec") if self.path.endswith(mutant.path) else unchanged(self, name)

    class Alarm:
        def pytest_runtest_setup(self, item):
            signal.alarm(15 + int(3 * seconds.get(item.nodeid, 10)))

        def pytest_collection_modifyitems(self, items):
            items.sort(key=lambda item: seconds.get(item.nodeid, 0))

    loader.get_code = get_code
    if arguments == ON_DEVICE:
        importlib.import_module("python_npu").install()
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    os._exit(int(pytest.main([*_PYTEST, "--timeout=0", "--timeout-method=thread", *arguments], plugins=[Alarm()])))


def is_noticed(seconds, lines, mutant):
    def tests_at(numbers):
        return {name.partition("|")[0] for number in numbers for name in lines[mutant.path].get(number, ())} - {""}

    # A constant or a default runs only on import, so it meets every test of its file.
    tests = sorted(tests_at([mutant.line]) or tests_at(lines[mutant.path]))
    return fails(mutant, tests, seconds) or (mutant.part == "staging" and fails(mutant, ON_DEVICE, seconds))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--changes", type=int, default=40, help="in each part")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory() as folder:
        seconds, lines = survey(folder)
        mutants = [mutant for part in args.parts for mutant in draw(part, args.changes, args.seed)]
        # What every run needs and no change touches is loaded once.
        for name in ("torch", "pytest", "hypothesis.strategies", "eplb.planner"):
            importlib.import_module(name)
        sys.modules["eplb.planner"].warm_up()
        sys.pycache_prefix, sys.dont_write_bytecode = folder, False
        gc.freeze()
        unchanged = Mutant("staging", path := PARTS["staging"][0], 0, Path(path).read_text())
        if fails(unchanged, TESTS, seconds) or fails(unchanged, ON_DEVICE, seconds):
            sys.exit("the tests fail in a forked process without any change")
        noticed = dict.fromkeys(args.parts, 0)
        with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
            for mutant, found in zip(mutants, pool.imap(partial(is_noticed, seconds, lines), mutants), strict=True):
                noticed[mutant.part] += found
                print("noticed" if found else "MISSED ", mutant, flush=True)
    for part, count in noticed.items():
        print(f"{part}: {count} of {sum(mutant.part == part for mutant in mutants)}")


if __name__ == "__main__":
    main()
