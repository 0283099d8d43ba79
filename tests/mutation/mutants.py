"""Small wrong versions of the package's functions, and a way to put one in the place of the live function."""

import ast
import copy
import gc
import types
from collections import Counter
from pathlib import Path
from typing import NamedTuple

OPERATORS = {
    ast.Sub: ast.Add,
    ast.Add: ast.Sub,
    ast.Mult: ast.Div,
    ast.Div: ast.Mult,
    ast.FloorDiv: ast.Mod,
    ast.Mod: ast.FloorDiv,
    ast.Pow: ast.Mult,
    ast.BitAnd: ast.BitOr,
    ast.BitOr: ast.BitAnd,
    ast.And: ast.Or,
    ast.Or: ast.And,
    ast.Lt: ast.GtE,
    ast.LtE: ast.Gt,
    ast.Gt: ast.LtE,
    ast.GtE: ast.Lt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
}
PAIRS = "min max, amin amax, minimum maximum, argmin argmax, sum mean, any all, is_first is_last, ones_like zeros_like"
OTHER_NAME = {a: b for pair in PAIRS.split(", ") for a, b in (pair.split(), pair.split()[::-1])}
#: Methods whose call may be left out, and functions that may return their first argument.
SKIPPED = {"abs", "clamp", "clamp_", "detach", "exp", "flip", "log", "masked_fill", "sqrt", "square", "tanh"}
BYPASSED = {"standardize", "_with_noise", "where"}


class Mutant(NamedTuple):
    """``name`` says what was changed, in words that outlast an edit elsewhere in the file."""

    name: str
    path: Path
    lines: range
    function: tuple[str, int]
    node_index: int
    variant: int


def variants(node):
    """What may stand in the place of a node."""

    def changed(**fields):
        return type(node)(**dict(ast.iter_fields(node)) | fields)

    if isinstance(node, ast.BinOp | ast.AugAssign | ast.BoolOp) and type(node.op) in OPERATORS:
        yield changed(op=OPERATORS[type(node.op)]())
    if isinstance(node, ast.Compare) and type(node.ops[0]) in OPERATORS:
        yield changed(ops=[OPERATORS[type(node.ops[0])](), *node.ops[1:]])
    if isinstance(node, ast.UnaryOp) and not isinstance(node.operand, ast.Constant):
        yield node.operand
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        yield ast.Constant(node.value + 1 if type(node.value) is int or not node.value else node.value * 2)
    if isinstance(node, ast.IfExp):
        yield from (node.body, node.orelse)
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and "super()" not in ast.unparse(node):
        yield ast.Pass()
    if isinstance(node, ast.Call):
        field = "attr" if isinstance(node.func, ast.Attribute) else "id"
        name = getattr(node.func, field, None)
        if name in OTHER_NAME:
            yield changed(func=type(node.func)(**dict(ast.iter_fields(node.func)) | {field: OTHER_NAME[name]}))
        if (
            name in SKIPPED
            and field == "attr"
            and getattr(node.func.value, "id", "") not in ("math", "torch", "tensors")
        ):
            yield node.func.value
        if name in BYPASSED:
            yield from node.args[1:] if name == "where" else node.args[:1]


def functions_in(tree):
    for node in tree.body:
        for each in node.body if isinstance(node, ast.ClassDef) else [node]:
            if isinstance(each, ast.FunctionDef):
                first_line = min(part.lineno for part in [each, *each.decorator_list])
                yield (each.name if each is node else f"{node.name}.{each.name}", first_line), each


def nodes_in(function):
    """Those that compute something: not annotations, messages, summaries or assertions."""
    waiting = list(function.body)
    while waiting:
        node = waiting.pop(0)
        is_report = isinstance(node, ast.Expr) and ast.unparse(node).startswith(("summary.", "_log."))
        if not (is_report or isinstance(node, ast.Raise | ast.Assert | ast.JoinedStr)):
            yield node
            annotations = [getattr(node, field, None) for field in ("annotation", "returns")]
            waiting[:0] = [each for each in ast.iter_child_nodes(node) if each not in annotations]


def mutants_of(path):
    for name, function in functions_in(ast.parse(path.read_text())):
        seen = Counter()
        for index, node in enumerate(nodes_in(function)):
            for variant, other in enumerate(variants(node)):
                before, after = (
                    _short(ast.unparse(ast.fix_missing_locations(copy.deepcopy(each)))) for each in (node, other)
                )
                seen[label := f"{path.stem}.{name[0]}: {before} -> {after}"] += 1
                yield Mutant(
                    label + f" ({seen[label]})" * (seen[label] > 1),
                    path,
                    range(node.lineno, node.end_lineno + 1),
                    name,
                    index,
                    variant,
                )


def live_functions():
    """By file, qualified name and first line, however decorators have wrapped them."""
    functions = (each for each in gc.get_objects() if type(each) is types.FunctionType)
    return {(each.__code__.co_filename, _key(each.__code__)): each for each in functions}


def apply(mutant, functions):
    tree = ast.parse(mutant.path.read_text())
    definition, function = dict(functions_in(tree))[mutant.function], functions[str(mutant.path), mutant.function]
    target = list(nodes_in(definition))[mutant.node_index]
    # A method that no longer calls super() must still take the cell that it was made with.
    definition.body += [ast.Expr(ast.Name(name, ast.Load())) for name in function.__code__.co_freevars]
    other = list(variants(target))[mutant.variant]

    class Replacing(ast.NodeTransformer):
        def visit(self, node):
            return ast.copy_location(other, node) if node is target else self.generic_visit(node)

    codes = [compile(ast.fix_missing_locations(Replacing().visit(tree)), str(mutant.path), "exec")]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    new = next(code for code in codes if _key(code) == mutant.function)
    function.__code__ = new


def _key(code):
    return code.co_qualname, code.co_firstlineno


def _short(text):
    return text if len(text) <= 70 else f"{text[:45]} ... {text[-20:]}"
