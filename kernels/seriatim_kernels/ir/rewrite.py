"""Rewriting a function's syntax tree, for the two things that Python gives a tracer no way to do.

`~` becomes a logical not, as it is in NumPy. And each statement may become a small function of its own, a
step, so that joins.py can run the paths through it one after another and join them where it ends.
"""

import __future__

import ast
import contextlib
import dis
import functools
import inspect
import linecache
from collections.abc import Collection, Iterator
from types import CodeType
from typing import Any, cast

JOINED, RESOLVED, INVERTED = "__joined__", "__resolved__", "__inverted__"
"""Rewritten code calls functions of these names. joins.py has them."""

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def uses_invert(code: CodeType) -> bool:
    return any(dis.opmap["UNARY_INVERT"] in each.co_code[::2] for each in _codes_in(code))


@functools.lru_cache(maxsize=1024)
def rewritten(code: CodeType, file: str, in_steps: bool) -> CodeType:
    """Return a function's code, rewritten. It is returned as it is if its source cannot be found."""
    if not (in_steps or uses_invert(code)) or (function := _definition(code, file)) is None:
        return code
    in_steps = in_steps and not code.co_flags & _SUSPENDS
    own = {*code.co_varnames, *code.co_cellvars}
    variables = own.union(code.co_freevars) if in_steps else set[str]()
    _Expressions(variables, in_steps).generic_visit(function)
    if in_steps:
        body = [*_Steps(variables).block(function.body), *_parsed(function, "return 'return', None")]
        # Only an assignment makes a name local, and the steps have taken them all.
        declared = _parsed(function, f"if False: {' = '.join([*sorted(own), '__step__', 'None'])}")
        step = _Steps(variables).step(function, body)
        function.body = [*declared, step, *_parsed(function, f"return {JOINED}(__step__)[1]")]
    # An enclosing function supplies the free variables. Under its own name, the function would be one too.
    [outer], function.name = _parsed(function, f"def outer({', '.join(code.co_freevars)}): pass"), "__event__"
    outer.body = [function]
    found = next(each for each in _codes_in(_compiled([outer], code, file)) if each.co_name == function.name)
    return found.replace(co_name=code.co_name)


def _definition(code: CodeType, file: str) -> Any:
    """Return a function's syntax tree, if its source still compiles to the very code that is running."""
    with contextlib.suppress(SyntaxError):
        module = ast.parse("".join(linecache.getlines(file)))
        for statement, node in ((each, node) for each in module.body for node in ast.walk(each)):
            if isinstance(node, ast.FunctionDef) and _start(node) == (code.co_name, code.co_firstlineno):
                # A notebook compiles each statement alone, which gives slightly different code.
                versions = (_compiled(each, code, file) for each in (module.body, [statement]))
                return node if any(code in _codes_in(each) for each in versions) else None
    return None


def _start(function: ast.FunctionDef) -> tuple[str, int]:
    return function.name, min([function.lineno, *(each.lineno for each in function.decorator_list)])


def _compiled(body: list[ast.stmt], like: CodeType, file: str) -> CodeType:
    flags = like.co_flags & __future__.annotations.compiler_flag
    module = ast.fix_missing_locations(ast.Module(body, []))
    return cast(CodeType, compile(module, file, "exec", flags, dont_inherit=True))


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes_in(inner)


def _parsed(at: ast.AST, source: str) -> list[Any]:
    """Return some statements, placed on the line of another node so that messages point there."""
    statements = ast.parse(source).body
    for node in (node for each in statements for node in ast.walk(each)):
        ast.copy_location(node, at)
    return statements


class _Expressions(ast.NodeTransformer):
    """A pass that rewrites `~`, reads of variables, and each expression that may take several paths."""

    def __init__(self, variables: Collection[str], in_steps: bool) -> None:
        self._variables, self._in_steps = variables, in_steps

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.pattern):  # A pattern's names are not expressions.
            return node
        match self.generic_visit(node):
            case ast.UnaryOp(ast.Invert(), operand):
                return self._call(INVERTED, operand)
            case ast.Name(name, ast.Load()) if name in self._variables:
                return self._call(RESOLVED, node)
            case ast.AugAssign(ast.Name(name)) if name in self._variables:
                return [*_parsed(node, f"{name} = {RESOLVED}({name})"), node]
            case ast.Call() | ast.IfExp() | ast.BoolOp() | ast.UnaryOp(ast.Not()) if self._in_steps:
                return self._step(node)
            case ast.Compare(_, [_, _, *_] | [ast.In() | ast.NotIn()]) if self._in_steps:
                return self._step(node)
        return node

    def _call(self, function: str, argument: ast.expr) -> ast.expr:
        return ast.copy_location(ast.Call(ast.Name(function, ast.Load()), [argument], []), argument)

    def _step(self, node: ast.expr) -> Any:
        # These would bind a name in the lambda, or make a generator of it.
        if any(isinstance(each, ast.NamedExpr | ast.Yield | ast.YieldFrom) for each in ast.walk(node)):
            return node
        [step] = _parsed(node, f"{JOINED}(lambda: ('return', None))[1]")
        step.value.value.args[0].body.elts[1] = node
        return step.value


class _Steps:
    """A pass that makes a step of each statement. A step returns None, or how it left and with what value."""

    def __init__(self, variables: Collection[str]) -> None:
        self._variables = variables

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return [line for statement in statements for line in self._statement(statement)]

    def step(self, at: ast.AST, body: list[ast.stmt]) -> Any:
        # A statement may bind a name in many ways, and each is held as text in some field of a node.
        fields = (value for each in body for node in ast.walk(each) for _, value in ast.iter_fields(node))
        names = {value.partition(".")[0] for value in fields if isinstance(value, str)}
        shared = sorted(names.intersection(self._variables))
        [step] = _parsed(at, f"def __step__(): {'nonlocal ' + ', '.join(shared) if shared else 'pass'}")
        step.body += body
        return step

    def _statement(self, node: Any) -> list[ast.stmt]:
        match node:
            case ast.Return(value):
                [leaving] = _parsed(node, "return 'return', None")
                leaving.value.elts[1] = value or leaving.value.elts[1]
                return [leaving]
            case ast.Break() | ast.Continue():
                return _parsed(node, f"return {type(node).__name__.lower()!r}, None")
            case ast.AnnAssign(target, _, value):
                assigned = ast.Assign([target], value) if value else ast.Pass()
                return self._statement(ast.copy_location(assigned, node))
            case ast.Nonlocal():
                return _parsed(node, "pass")
        parts = [] if isinstance(node, _SCOPES) else [node]
        for part in (*parts, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
            for name in {"body", "orelse", "finalbody"}.intersection(part._fields):
                setattr(part, name, self.block(getattr(part, name)))
        if isinstance(node, ast.For | ast.While):
            turn = f"if __left__ := {JOINED}(__step__, is_loop_body=True):"
            leaving = _parsed(node, f"{turn}\n if __left__[0] == 'break': break\n return __left__")
            node.body = [self.step(node, node.body), *leaving]
        return [
            self.step(node, [node]),
            *_parsed(node, f"if __left__ := {JOINED}(__step__): return __left__"),
        ]
