"""Before a cell runs, takes the results of sessions' background cells, and fetches the kept values that it needs."""

import ast
from typing import Any

from ..capture.results import stale_settings
from ..capture.session import reach
from ..capture.session import replica as replicas
from ..capture.session.placeholder import placeholders
from ..sessions import fetching, replies

_refusals: list[BaseException] = []


def register(shell: Any) -> None:
    shell.ast_transformers[:] = [each for each in shell.ast_transformers if not isinstance(each, _Fetcher)]
    shell.ast_transformers.append(_Fetcher(shell))
    shell.events.register("post_run_cell", _release)


def _release(result: Any) -> None:
    for replica in replicas.all_replicas():
        replica.release()


class _Fetcher(ast.NodeTransformer):
    """IPython shows it the code of each cell, and of magics such as `%time`. It can put an error in its place."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell

    def visit_Module(self, tree: ast.Module) -> ast.Module:
        namespace = self._shell.user_ns
        try:
            for replica in replicas.all_replicas():
                if replica.pending and not _only_manages_jobs(tree):
                    replies.take_ended(replica)
                replica.note_assigned(_surely_assigned(tree))
            if placeholders(namespace) and not _only_shows_a_name(tree):
                fetching.fetch_for(reach.needs_of_plain_cell(tree), namespace)
            if stale_settings.has_any():
                stale_settings.check_plain_cell(tree, reach.needs_of_plain_cell(tree), namespace)
        except SyntaxError:
            pass  # The cell raises it by itself.
        except (Exception, KeyboardInterrupt) as error:
            # IPython would drop a transformer that raises, and run the cell all the same.
            _refusals[:] = [KeyboardInterrupt() if isinstance(error, KeyboardInterrupt) else error]
            return ast.parse(f"__import__({__name__!r}, fromlist=['_']).raise_refusal()")
        return tree


def raise_refusal() -> None:
    raise _refusals.pop()


def _only_shows_a_name(tree: ast.Module) -> bool:
    match tree.body:
        case [ast.Expr(value=ast.Name())]:
            return True
    return False


def _only_manages_jobs(tree: ast.Module) -> bool:
    """Such a command sees neither variables nor files, and `attach` and `pull` take a job's results by themselves."""
    match tree.body:
        case [
            ast.Expr(ast.Call(ast.Attribute(attr="run_line_magic"), [ast.Constant("train"), ast.Constant(str(line))]))
        ]:
            return not any(each in line for each in ("submit", "{", "$"))
    return False


def _surely_assigned(tree: ast.Module) -> list[str]:
    targets = (target for node in tree.body if isinstance(node, ast.Assign) for target in node.targets)
    return [target.id for target in targets if isinstance(target, ast.Name)]
