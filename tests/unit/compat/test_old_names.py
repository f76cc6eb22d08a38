"""A program that was written against a release goes on working.

released-names.txt has each public module, name and member of the release, a callable with its parameters.
"""

import copy
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

from basics.old_names import OLD_NAMES
from policy.rollout import journal, steps
from tests.support.amd_model import AmdModel
from tests.support.model import run_until

ROOT = Path(__file__).parents[3]
RELEASED = Path(__file__).with_name("released-names.txt").read_text().splitlines()


def has_field(owner, name):
    return any(name in getattr(each, "__annotations__", ()) for each in getattr(owner, "__mro__", ()))


def loss(entry):
    module, path, parameters = re.fullmatch(r"([\w.]+):?([\w.]*)(?:\((.*)\))?", entry).groups()
    found = importlib.import_module(module)
    for name in filter(None, path.split(".")):
        if not hasattr(found, name):
            return None if has_field(found, name) else "is gone"
        owner, found = found, getattr(found, name)
    if parameters is None or isinstance(found, property):
        return None
    positional, _, named = (part.split() for part in parameters.partition("*"))
    within = (
        (old, new) for old, new in OLD_NAMES.items() if old.startswith((f"{module}:{path}.", f"{module}:{path}("))
    )
    renamed = dict([re.findall(r"\w+", each)[-1] for each in pair] for pair in within)
    positional, named = ([renamed.get(name, name) for name in each] for each in (positional, named))
    is_method = inspect.isfunction(found) and inspect.isclass(owner)
    is_method = is_method and not isinstance(inspect.getattr_static(owner, name), staticmethod)
    signature, itself = inspect.signature(found), [None] * is_method
    try:
        bound = signature.bind(*itself, *positional, **dict.fromkeys(named))
        signature.bind(*itself, **dict.fromkeys(positional + named))
    except TypeError as error:
        return str(error)
    moved = [name for name in positional if bound.arguments.get(name) != name]
    return f"{', '.join(moved)} moved" if moved else None


def test_every_name_of_the_release_still_works_with_its_arguments():
    assert {entry: lost for entry in RELEASED if (lost := loss(entry))} == {}


def released_tuples():
    for entry in RELEASED:
        if parts := re.fullmatch(r"([\w.]+):([A-Z]\w*)\((.*)\)", entry):
            found = getattr(importlib.import_module(parts[1]), parts[2])
            if hasattr(found, "_fields"):
                yield found, len(parts[3].split())


def test_a_named_tuple_has_its_released_length_and_keeps_its_later_fields():
    tuples = dict(released_tuples())
    assert any(len(kind._fields) > length for kind, length in tuples.items())
    for kind, length in tuples.items():
        values, whole = list(range(length)), kind(*range(len(kind._fields)))
        assert ([*whole], len(whole), whole[-1]) == (values, length, values[-1]), kind
        assert kind._make(values) == kind(*values)
        assert copy.copy(whole) == whole._replace() == whole


def test_a_flights_modules_are_still_modules():
    model = AmdModel()
    host = model.add_node("n1")
    model.add_policy({"imageCheck": False, "reboot": "Never"})
    model.change_module("595")
    run_until(model, host, "Load")
    node, flight = model.snapshot.node("n1"), importlib.import_module("policy.rollout.flight")

    assert flight.Flight(node, journal.peek(node), steps.Orders(), model.now).modules == [node.modules["amd"]]


def test_the_table_has_only_released_names_and_the_code_uses_none():
    assert {re.split(r"[(\[]", old)[0] for old in OLD_NAMES} <= {entry.partition("(")[0] for entry in RELEASED}
    imports = {
        f"{module}.{name}" if separator == "." else f"{module}:{name}" if name else module
        for path in ROOT.glob("[a-z]*/**/*.py")
        if path != Path(__file__)
        for module, names in re.findall(r"^\s*from ([\w.]+) import (.+)", path.read_text(), re.MULTILINE)
        for name in re.findall(r"(?:^|, )(\w+)", names)
        for separator in ".:"
    }
    assert imports & OLD_NAMES.keys() == set()


def test_a_module_is_the_same_however_it_is_imported_and_hides_no_new_one():
    program = """
import importlib, sys
from policy.reports import history

for name in sys.argv[1:]:
    package, _, module = name.rpartition(".")
    assert getattr(__import__(package, fromlist=[module]), module) is importlib.import_module(name), name
assert sys.modules["policy.reports"].history is history
"""
    modules = [entry for entry in RELEASED if "." in entry and ":" not in entry]
    subprocess.run([sys.executable, "-c", program, *modules], cwd=ROOT, check=True)


def test_an_old_name_is_the_very_thing_that_it_became_in_a_new_process():
    program = """
import policy.explain.history, policy.reports.activity
from controller.cluster import Cluster, context
from kube.resources import Resource
from policy.rollout.fleet import Fleet, Hold, Standstill
from policy.rollout.steps import Orders
from vendors.base import Kind
from policy import nodes
from policy.cluster.nodes import NodeView

assert policy.explain.history.Event is policy.reports.activity.Event and nodes.NodeView is NodeView
assert Resource is Kind and Hold is Standstill and context.Cluster is Cluster
assert Orders(hold="paused").hold == Orders(standstill="paused").standstill == "paused"
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
