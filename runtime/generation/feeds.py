"""Gives arrays to the inputs that have their roles."""

from __future__ import annotations

from collections.abc import Mapping

from ...base.dtypes import Array
from ...base.plan import Role
from ..runner import Runner
from ..steps import Values


def check_roles(runner: Runner, roles: Mapping[str, Role]) -> None:
    for name in roles:
        if name not in runner.inputs or runner.inputs[name].dtype is None:
            raise runner.plan.error(f'"roles" names {name}, which is not a tensor input')


def input_with(role: Role, roles: Mapping[str, Role]) -> str | None:
    return next((name for name in roles if roles[name] == role), None)


def feeds_by_role(
    runner: Runner, roles: Mapping[str, Role], arrays: Mapping[Role, Array]
) -> Values:
    """Each array in its input's element type. Those that the model does not take are left out."""
    return {
        name: arrays[role].astype(dtype.numpy)
        for name, role in roles.items()
        if role in arrays and (dtype := runner.inputs[name].dtype) is not None
    }
