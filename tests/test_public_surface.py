"""What a release offered keeps working. No line ever leaves ``public_surface.txt``.

After a deliberate addition: python -m tests.test_public_surface
"""

import ast
import importlib
import inspect
import re

import pytest

import alf_lite
from tests.building import ROOT

PINNED = ROOT / "tests/public_surface.txt"
COMMANDS = ["collect", "export", "play", "plot", "serve_env", "train", "tune"]
# The underscored members that subclasses of RLTrainer are meant to use.
PROTECTED = {"_create_environment", "_register_env", "_restore_checkpoint"}


class Shown(str):
    __repr__ = str.__str__


def signature(function):
    def plain(parameter):
        default = parameter.default
        if default is not parameter.empty:
            default = Shown(getattr(default, "__name__", None) or re.sub(r" at 0x\w+", "", repr(default)))
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature([plain(each) for each in inspect.signature(function).parameters.values()]))


def is_ours(value):
    return getattr(value, "__module__", "").startswith("alf_lite")


def described(name, value):
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from described(f"{name}.{member}", getattr(value, member))
    elif inspect.isclass(value) and is_ours(value):
        takes = value if hasattr(value, "_fields") else is_ours(value.__init__) and value.__init__
        yield f"{name}{signature(takes) if takes else ''}"
        if name.count(".") == 1 or value.__name__ not in alf_lite.__all__:
            yield from (f"{name}.{member}" for member in members_of(value))
    else:
        yield f"{name}{signature(value) if inspect.isfunction(value) else ''}"


def members_of(kind):
    """Those that the class brings in itself; an override is pinned where it was brought in."""
    for name, member in sorted(vars(kind).items()):
        if (name.startswith("_") and name not in PROTECTED) or (name != "forward" and hasattr(kind.__mro__[1], name)):
            continue
        if isinstance(member, property):
            yield name
        elif inspect.isfunction(member) or isinstance(member, staticmethod | classmethod):
            yield f"{name}{signature(getattr(kind, name))}"
        elif name.isupper():
            yield f"{name} = {member}"


def surface():
    yield from described("alf_lite", alf_lite)
    for command in COMMANDS:
        for action in importlib.import_module(f"alf_lite.bin.{command}").make_parser()._actions[1:]:
            yield f"{command} {' '.join(action.option_strings) or action.dest} = {action.default}"
    yield from (f"conf {path.stem}" for path in sorted((ROOT / "confs").glob("*.gin")))


def accepts(present, pinned):
    """Whether a line offers all that another did: it may only have further parameters, which have defaults."""
    old, new = (line.removesuffix(")").removesuffix(", **kwargs") for line in (pinned, present))
    if "(" not in pinned or not new.startswith(f"{old}, ") or ("**kwargs" in pinned and "**kwargs" not in present):
        return present == pinned
    return all(default is not None for default in defaults_in(new.removeprefix(f"{old}, ")))


def defaults_in(parameters):
    return ast.parse(f"def f(*, {parameters.removeprefix('*, ')}): pass").body[0].args.kw_defaults


def test_the_public_names_signatures_flags_and_confs_are_the_pinned_ones():
    pinned, present = set(PINNED.read_text().splitlines()), set(surface())
    lost = [line for line in sorted(pinned - present) if not any(accepts(each, line) for each in present)]
    assert lost == [], "removed or changed"
    assert sorted(present - pinned) == [], "added"


@pytest.mark.parametrize(
    ("present", "accepted"),
    [
        ("f(a, b=1, c=(1, 2), **kwargs)", True),
        ("f(a, b=1, c, **kwargs)", False),
        ("f(a, b=12, **kwargs)", False),
        ("f(a, b=1, c=2)", False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(present, accepted):
    assert accepts(present, "f(a, b=1, **kwargs)") == accepted


if __name__ == "__main__":
    known = PINNED.read_text().splitlines()
    PINNED.write_text("".join(f"{line}\n" for line in dict.fromkeys([*known, *surface()])))
