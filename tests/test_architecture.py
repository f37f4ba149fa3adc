"""The package's import graph, and the modules that may depend on TensorFlow."""

import ast
import re
import subprocess
import sys
from collections import defaultdict
from functools import cache
from graphlib import TopologicalSorter

import pytest

from tests.support import REPOSITORY_ROOT

# Component -> the components that it may import, together with all that those may import.
# A module belongs to the component with the longest name that is a prefix of its own.
DEPENDENCIES = {
    "errors": [],
    "examples": [],
    "utils": ["errors"],
    "imaging": ["utils"],
    "structures": ["imaging"],
    "reuse": ["structures"],
    "ops": ["structures"],
    "preprocessing": ["ops"],
    "layers": ["ops"],
    "backbones": ["layers"],
    "models": ["backbones"],
    "models.copy_move": ["models"],
    "models.trace": ["models"],
    "models.generated": ["models"],
    "models.fusion": ["models"],
    "models.rcnn": ["models.copy_move", "models.trace", "models.generated", "models.fusion"],
    "models.serialization": ["models.rcnn"],  # It registers every model with Keras.
    "models.large": ["models.serialization"],
    "data.index": ["structures"],
    "data.splits": ["data.index"],
    "data.layouts": ["data.splits"],
    "data.synthesis": ["data.splits"],
    "data.records": ["data.layouts", "data.synthesis", "preprocessing"],
    "data.pipeline": ["data.records"],
    "data": ["data.pipeline"],
    "inference": ["models.serialization", "preprocessing"],
    "baselines": ["inference"],
    "evaluation": ["inference", "data"],
    "serving": ["inference", "data", "examples"],
    "api": ["serving", "baselines", "models.large"],
    "graph_detector": ["api"],
    "report": ["evaluation"],
    "jobs": ["api", "report", "reuse"],
    "training": ["api", "evaluation"],
    "paper": ["training", "report"],
    "cli": ["jobs", "paper"],
}
# Module names are relative to `tfedge`, whose own `__init__` only re-exports names lazily.
SOURCES = {
    ".".join(path.with_suffix("").relative_to(REPOSITORY_ROOT / "tfedge").parts): path.read_text()
    for path in (REPOSITORY_ROOT / "tfedge").glob("**/*.py")
    if path.parent.name != "tfedge" or not path.name.startswith("__")
}
SOURCES = {name.removesuffix(".__init__"): source for name, source in SOURCES.items()}


@cache
def list_imports(module):
    """Return every imported dotted name, including those in functions and for type checking."""
    names = set()
    for node in ast.walk(ast.parse(SOURCES[module])):
        if isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    return names


def find_longest_prefix(name, candidates):
    prefixes = (prefix for prefix in candidates if f"{name}.".startswith(f"{prefix}."))
    return max(prefixes, key=len, default=None)


@cache
def list_internal_imports(module):
    names = (name for name in list_imports(module) if name.startswith("tfedge."))
    return {find_longest_prefix(name.removeprefix("tfedge."), SOURCES) for name in names} - {None}


@cache
def list_allowed_components(component):
    return {component}.union(*map(list_allowed_components, DEPENDENCIES[component]))


def test_every_module_belongs_to_a_component_and_every_component_exists():
    components = {find_longest_prefix(module, DEPENDENCIES) for module in SOURCES}
    assert components == DEPENDENCIES.keys()


def test_imports_follow_the_dependency_graph():
    edges = [(module, imported) for module in SOURCES for imported in list_internal_imports(module)]
    components = {module: find_longest_prefix(module, DEPENDENCIES) for module in SOURCES}
    violations = [
        f"{module} imports {imported}"
        for module, imported in edges
        if components[imported] not in list_allowed_components(components[module])
    ]
    assert len(edges) > 100
    assert not violations, "\n".join(violations)


@pytest.mark.parametrize("merges_subpackages", [False, True])
def test_imports_have_no_cycle(merges_subpackages):
    def truncate_name(module):
        component = find_longest_prefix(module, DEPENDENCIES)
        depth = component.count(".") + 2 if merges_subpackages else None
        return ".".join(module.split(".")[:depth])

    graph = defaultdict(set)
    for module in SOURCES:
        node = truncate_name(module)
        graph[node] |= set(map(truncate_name, list_internal_imports(module))) - {node}
    TopologicalSorter(graph).prepare()  # Raises `CycleError`.


def test_model_code_imports_tensorflow_only_for_two_kernels_and_tf_data():
    modules = {
        module
        for module in SOURCES
        if module.split(".")[0] in ("ops", "layers", "backbones", "models")
        and any(name.split(".")[0] == "tensorflow" for name in list_imports(module))
    }
    assert modules == {"ops.roi", "ops.backend", "models.class_weights"}


def test_private_tensorflow_apis_are_confined_to_tf_compat():
    pattern = re.compile(r"tensorflow\.python\b|__internal__|\b(tf|session)\.[\w.]*\b_[a-z]")
    assert [name for name in SOURCES if pattern.search(SOURCES[name])] == ["utils.tf_compat"]


def test_help_and_rest_client_do_not_import_tensorflow():
    script = """
import contextlib, sys, tfedge
from tfedge.cli.main import COMMANDS, main
for name in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
assert not {"numpy", "cv2"} & sys.modules.keys()
tfedge.load("http://127.0.0.1:8501")  # It connects only at the first request.
assert not {"tensorflow", "keras"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)
