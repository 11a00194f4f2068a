"""The registry of the compiler's parts."""

import pkgutil
from importlib import import_module

import pytest
from meshwright.api import MeshwrightError
from meshwright.base import weights
from meshwright.base.registry import registry


@pytest.mark.parametrize("sort", ["dialects", "passes", "targets", "weights"])
def test_a_name_cannot_be_registered_twice(sort):
    table = getattr(registry(), sort)
    name = next(iter(table))
    part = table[name]
    with pytest.raises(MeshwrightError, match=f'there is already a .* named "{name}"'):
        table.add(name, object())
    assert table[name] is part


def test_each_pass_is_registered_under_its_own_name():
    assert [cls.name for cls in registry().passes.values()] == list(registry().passes)


def test_every_kind_of_weight_is_registered():
    names = [f"{weights.__name__}.{each.name}" for each in pkgutil.iter_modules(weights.__path__)]
    members = [each for m in (weights, *map(import_module, names)) for each in vars(m).values()]
    classes = [each for each in members if isinstance(each, type)]
    kinds = {c.kind: c for c in classes if issubclass(c, weights.Weight) and "kind" in vars(c)}
    assert kinds == dict(registry().weights)
