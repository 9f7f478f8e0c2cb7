"""The kit finds a plugin's switches by reading its source, so you need not list them.

It tries the other value of each boolean, each value of a list of choices, and the values that the
backend declares. It leaves a switch alone if its name suggests a path, an address, a device,
reporting, warm-up or another precision.
"""

# The plugin is not imported. A variable counts if a table of functions reads it, as in vLLM's
# `envs.py`, whatever the table and its file are called. So does a variable that the code reads
# directly, as with `os.getenv`, unless it is vLLM's own or the plugin sets it itself. So does each
# key of `additional_config` that the code looks up, and does not set itself.

import ast
import functools
import re
from collections.abc import Iterator
from pathlib import Path

from vllm_spyre_tests._base.cache import shared_cache
from vllm_spyre_tests._base.packages import package_files, package_folder

CONFIG = "additional_config"
"""A key of this argument of vLLM's is named as in `additional_config.fusion.enabled`."""
Values = tuple[str | bool, ...]
"""These are a switch's values other than its default. A switch with none is only listed."""
_UNSAFE_TO_GUESS = re.compile(
    r"(^|[_.])(DIRS?|PATHS?|FILES?|ROOT|HOME|URLS?|URI|HOSTS?|ADDR(ESS)?|IP|PORTS?|DEVICES?|BACKEND"
    r"|PLATFORMS?|KEY|SECRET|REQUIRE|ONLY|DUMMY|FAKE|MOCK|RANDOM|DUMP|PROFIL\w*|TRACE|TELEMETRY|USAGE"
    r"|TRACK|UPLOAD|REMOTE|INSECURE|DAEMON|RAY|MULTIHOST|PATHWAYS|WARM_?UP|V1|DISABLE_MM|QUANT\w*|C8"
    r"|[HN]CCL|RDMA|FABRIC|FP\d+|INT8|INT4|BF16)([_.]|$)",
    re.IGNORECASE,
)
"""Such switches name a path or device, use the network, forbid a start or change the answers."""
_VARIABLE = re.compile(r"[A-Z][A-Z\d_]+")
_READS = re.compile(r"(^|\.)(getenv|environ\.get)$")
_ENVIRON = re.compile(r"(^|\.)environ$")
_AS_A_BOOLEAN = re.compile(r"(?i)bool\w*\(|[=!]= '[01]'|in [(\[{]'[01]'|'true'|'false'")


@functools.cache
def switches_of(plugin: str) -> dict[str, Values]:
    """Return each switch of the plugin, with its values other than the default."""
    if plugin == "vllm":
        return {}
    files = [path for path in package_files(plugin) if path.suffix == ".py"]
    question = [(str(p), p.stat().st_mtime_ns, p.stat().st_size) for p in (Path(__file__), *files)]
    if (found := shared_cache().get(question)) is None:
        shared_cache().put(question, found := switches_in(files))
    return {name: tuple(values) for name, values in found.items()}


def switches_in(files: list[Path]) -> dict[str, Values]:
    """Return the switches that these source files read."""
    sources = [source for source in map(_Source.of, files) if source]
    declared = {name for source in sources for name in source.declared}
    foreign = {name for source in sources for name in source.written} | _variables_of_vllm()
    found: dict[str, Values] = {}
    for source in sources:
        for name, values in (*source.variables(), *source.config_keys()):
            if name in declared or name not in foreign:
                found[name] = found.get(name) or (() if _UNSAFE_TO_GUESS.search(name) else values)
    return dict(sorted(found.items()))


def _variables_of_vllm() -> set[str]:
    source = _Source.of((package_folder("vllm") or Path("/none")) / "envs.py")
    return source.declared if source else set()


def _text(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


class _Source:
    """One of the plugin's files."""

    def __init__(self, tree: ast.Module) -> None:
        self._nodes = list(ast.walk(tree))
        self._parents = {
            child: node for node in self._nodes for child in ast.iter_child_nodes(node)
        }
        self._annotated = {
            ast.unparse(node.target): node
            for node in self._nodes
            if isinstance(node, ast.AnnAssign)
        }
        self.declared = {name for name in self._table_keys() if _VARIABLE.fullmatch(name)}
        """These are the keys of the file's tables of functions."""
        self.written = set(filter(None, map(self._set_by, self._nodes)))
        """The file sets these variables and keys of `additional_config` itself."""

    @classmethod
    def of(cls, path: Path) -> "_Source | None":
        """Parse the file, unless it cannot have a switch. The interface check reports a broken one."""
        try:
            code = path.read_bytes()
            return cls(ast.parse(code)) if re.search(rb"env|" + CONFIG.encode(), code) else None
        except (OSError, SyntaxError):
            return None

    def _table_keys(self) -> Iterator[str]:
        for table in (node for node in self._nodes if isinstance(node, ast.Dict)):
            if any(
                isinstance(v, ast.Lambda | ast.Call) and "env" in ast.unparse(v)
                for v in table.values
            ):
                yield from filter(None, map(_text, table.keys))

    def _set_by(self, node: ast.AST) -> str | None:
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            is_a_variable = _ENVIRON.search(ast.unparse(node.value))
            return _text(node.slice) if is_a_variable else self._config_path(node, {CONFIG: CONFIG})
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("environ.setdefault"):
            return _text(next(iter(node.args), None))
        return None

    def variables(self) -> Iterator[tuple[str, Values]]:
        """Yield each read of an environment variable, with the other values that it suggests."""
        for node in self._nodes:
            if isinstance(node, ast.Call) and (given := _arguments(node)):
                # The call is like `os.getenv(name, default)` or `env_choice(name, default, choices)`.
                name = _text(given[0]) or ""
                if _READS.search(ast.unparse(node.func)) or self._is_in_the_entry_of(name, node):
                    yield from [(name, self._other_values(name, node))] * bool(name)
            elif isinstance(node, ast.Subscript) and _ENVIRON.search(ast.unparse(node.value)):
                yield from ((name, ()) for name in filter(None, [_text(node.slice)]))
            elif isinstance(node, ast.Compare) and _ENVIRON.search(
                ast.unparse(node.comparators[0])
            ):
                yield from ((name, ()) for name in filter(None, [_text(node.left)]))

    def _is_in_the_entry_of(self, name: str, call: ast.Call) -> bool:
        return name in self.declared and any(isinstance(n, ast.Dict) for n in self._around(call))

    def _around(self, node: ast.AST) -> Iterator[ast.AST]:
        while parent := self._parents.get(node):
            yield (node := parent)

    def _other_values(self, name: str, call: ast.Call) -> Values:
        _, *rest = _arguments(call)
        declaration = self._annotated.get(name)
        stated = rest[0] if rest else declaration and declaration.value
        default = str(getattr(stated, "value", None))
        if choices := self._choices(call):
            return tuple(choice for choice in choices if choice != default)
        use: ast.AST = call  # the widest expression that has this read, short of a table's entry
        for node in self._around(call):
            if not isinstance(node, ast.Call | ast.Attribute | ast.Compare | ast.keyword):
                break
            use = node
        source = ast.unparse(use).lower()
        is_boolean = (
            (declaration and ast.unparse(declaration.annotation).startswith("bool"))
            or _AS_A_BOOLEAN.search(source)
            or (default in ("0", "1") and re.search("ENABLE|DISABLE|(^|_)USE_", name))
        )
        on, off = ("true", "false") if re.search("'(true|false)'", source) else ("1", "0")
        on, off = ("1", "0") if re.search("'[01]'|int\\(", source) else (on, off)
        return (off if default.lower() in ("1", "true") else on,) if is_boolean else ()

    def _choices(self, call: ast.Call) -> list[str]:
        """Return the choices that the call is given, or that a function lists for its one variable."""
        lists: list[ast.AST] = list(_arguments(call)[2:])
        function = next((n for n in self._around(call) if isinstance(n, ast.FunctionDef)), None)
        if function and len(re.findall(r"getenv\(|environ\.get\(", ast.unparse(function))) == 1:
            assignments = (node for node in ast.walk(function) if isinstance(node, ast.Assign))
            lists += [
                a.value for a in assignments if "choices" in ast.unparse(a.targets[0]).lower()
            ]
        for listed in (node for part in lists for node in ast.walk(part)):
            if isinstance(listed, ast.List | ast.Tuple | ast.Set):
                return [str(n.value) for n in listed.elts if isinstance(n, ast.Constant)]
        return []

    def config_keys(self) -> Iterator[tuple[str, Values]]:
        """Yield each lookup in `additional_config`, with the other value if its default is a boolean."""
        aliases = {CONFIG: CONFIG}
        assignments = (node for node in self._nodes if isinstance(node, ast.Assign))
        for assignment in sorted(assignments, key=lambda node: node.lineno):
            if path := self._config_path(assignment.value, aliases):
                aliases.setdefault(ast.unparse(assignment.targets[0]), path)
        for node in self._nodes:
            if isinstance(node, ast.Call | ast.Subscript) and not isinstance(
                getattr(node, "ctx", None), ast.Store
            ):
                given = _arguments(node) if isinstance(node, ast.Call) else []
                if (path := self._config_path(node, aliases)) and path != CONFIG:
                    default = getattr(given[1], "value", None) if given[1:] else None
                    yield path, (not default,) if isinstance(default, bool) else ()
                # A helper may be handed the table, and then the key.
                for table, key in zip(given, map(_text, given[1:]), strict=False):
                    if key and (path := self._config_path(table, aliases)):
                        yield f"{path}.{key}", ()

    def _config_path(self, node: ast.AST, aliases: dict[str, str]) -> str | None:
        """Return the dotted name of the part of `additional_config` that an expression gives."""
        match node:
            case ast.Attribute(attr=name) if name == CONFIG:
                return CONFIG
            case ast.Name() | ast.Attribute():
                return aliases.get(ast.unparse(node))
            case ast.BoolOp(op=ast.Or(), values=[first, *_]) | ast.IfExp(body=first):
                return self._config_path(first, aliases)
            case ast.Call(func=ast.Name(id="getattr"), args=[_, key, *_]) if _text(key) == CONFIG:
                return CONFIG
            case (
                ast.Call(func=ast.Attribute(value=table, attr="get"), args=[key, *_])
                | ast.Subscript(value=table, slice=key)
            ):
                path = self._config_path(table, aliases)
                return f"{path}.{_text(key)}" if path and _text(key) else None
        return None
