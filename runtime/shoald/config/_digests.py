"""Which of an app's functions an edit affects, so that a reload restarts only their processes.

A function depends on the statement that declared it, on every top-level statement that may have a
side effect, on the modules beside the file, and on the definitions that any of those name.
Comments, layout and line numbers do not count.
"""

import ast
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from hashlib import blake2b

from shoald.config.app_source import AppSource

_REACH_ANYTHING = {"globals", "eval", "exec"}
_PLAIN_MAKERS = {"dataclass", "BaseModel", "Struct", "NamedTuple", "TypedDict", "Enum", "StrEnum"}


class Digests:
    def __init__(self, source: AppSource, app_names: Container[str]) -> None:
        """`app_names` are the globals that hold the app."""
        self._app_names = app_names
        self._statements = ast.parse(source.files[source.path]).body
        self._shared = {each for each in self._statements if not self._only_declares(each)}
        self._definitions = defaultdict[str, list[ast.stmt]](list)
        for statement in self._statements:
            for name in _defined(statement):
                if name not in app_names:
                    self._definitions[name].append(statement)
        others = sorted(source.modules.keys() - {source.path.stem})
        self._modules = blake2b(repr([source.files[source.modules[m]] for m in others]).encode())
        self._plain_classes = set(filter(self._is_plain_class, self._statements))
        imported = {name.partition(".")[0] for each in others for name in source.imports(each)}
        if source.path.stem in imported:  # so a module may use any of its names
            self._shared.update(*self._definitions.values())
            self._plain_classes.clear()

    def of(self, lines: Iterable[int], all_classes: bool = True) -> str:
        """For a function that the statements on these lines declared.

        Its process needs `all_classes`, since a value on the board may be of any. What it does
        depends only on those that it leads to by name.
        """
        found = self._shared - (set() if all_classes else self._plain_classes)
        found |= {s for s in self._statements for n in lines if n in _lines(s)}
        waiting = list(found)
        for statement in waiting:
            names = _named(statement)
            for name in self._definitions if names & _REACH_ANYTHING else names:
                new = [each for each in self._definitions.get(name, ()) if each not in found]
                found.update(new)
                waiting += new
        digest = self._modules.copy()
        for statement in self._statements:
            if statement in found:
                digest.update(ast.dump(statement).encode(errors="backslashreplace"))
        return digest.hexdigest()[:32]

    def _only_declares(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                return all(map(self._is_of_app, statement.decorator_list))
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                return name in self._app_names or value is None or self._is_harmless(value)
            case ast.Expr(value):
                return self._is_harmless(value)
            case ast.For(body=body, orelse=[]):
                return all(map(self._only_declares, body))
            case ast.If(test, orelse=[]):
                return ast.unparse(test) == "__name__ == '__main__'"
        return False

    def _is_plain_class(self, statement: ast.stmt) -> bool:
        """No decorator, metaclass or base of the user's own may register it somewhere."""
        if not isinstance(statement, ast.ClassDef):
            return False
        makers = [*statement.decorator_list, *statement.bases]
        makers += [each.value for each in statement.keywords if each.arg == "metaclass"]
        names = (ast.unparse(each).partition("(")[0].rpartition(".")[2] for each in makers)
        return _PLAIN_MAKERS.issuperset(names)

    def _is_harmless(self, value: ast.expr) -> bool:
        calls = (isinstance(node, ast.Call | ast.NamedExpr) for node in ast.walk(value))
        return self._is_of_app(value) or not any(calls)

    def _is_of_app(self, node: ast.expr) -> bool:
        """As `app.action` and `app.rule(...)` are."""
        match node:
            case ast.Call(func):
                return self._is_of_app(func)
            case ast.Attribute(ast.Name(name)):
                return name in self._app_names
        return False


def _named(node: ast.AST) -> set[str]:
    """The names in it, other than a function's own parameters."""
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
    parameters = {each.arg for each in (*node.args.args, *node.args.kwonlyargs)}
    inside = set[str]().union(*map(_named, node.body)) - parameters
    outside = (child for child in ast.iter_child_nodes(node) if child not in node.body)
    return inside.union(*map(_named, outside))


def _defined(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    else:
        for child in ast.iter_child_nodes(node):
            yield from _defined(child)


def _lines(statement: ast.stmt) -> range:
    first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
    return range(first, (statement.end_lineno or first) + 1)
