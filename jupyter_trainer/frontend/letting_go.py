"""Has `del` or an assignment in a plain cell free a value at once, although we remember it for a job or a session."""

import ast
from typing import Any

from .. import console
from ..capture.session import replica as replicas
from ..client.results import bindings
from ..runtime.variables import drops


def register(shell: Any) -> None:
    shell.ast_transformers[:] = [each for each in shell.ast_transformers if not isinstance(each, _Releases)]
    shell.ast_transformers.append(_Releases())
    shell.events.register("post_run_cell", lambda result: bindings.release(shell.user_ns))


def release() -> None:
    bindings.release(console.shell().user_ns)
    for replica in replicas.all_replicas():
        replica.release()


class _Releases(ast.NodeTransformer):
    def visit_Module(self, tree: ast.Module) -> ast.Module:
        held = bindings.held_names().union(*(replica.agreed.shared.bound for replica in replicas.all_replicas()))

        def release_after(statement: ast.stmt, is_repeated: bool) -> ast.expr | None:
            if is_repeated or not drops.may_drop(statement, held):
                return None
            return ast.parse(f"__import__({__name__!r}, fromlist=['_']).release()", mode="eval").body

        if held:
            drops.follow_statements(tree, release_after)
        return tree
