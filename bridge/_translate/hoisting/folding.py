"""A width's expression without the choices and factors that cancel."""

from __future__ import annotations

import ast

from bridge._translate.hoisting.syntax import mutated


def folded(statement: str) -> str:
    """`w = a * (2 if c else 1) // 2 if c else a` is `w = a`."""
    tree = ast.parse(statement)
    if mutated(tree):
        return statement
    before = ast.unparse(tree)
    after = ast.unparse(_Folder({}).visit(tree))
    return statement if after == before else after


class _Folder(ast.NodeTransformer):
    """Attributes: decided: How each test around the current node came out, by its text."""

    def __init__(self, decided: dict[str, bool]) -> None:
        self.decided = decided

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        test = ast.unparse(node.test)
        if test in self.decided:
            return self.visit(node.body if self.decided[test] else node.orelse)
        node.body = _Folder({**self.decided, test: True}).visit(node.body)
        node.orelse = _Folder({**self.decided, test: False}).visit(node.orelse)
        return node.body if ast.dump(node.body) == ast.dump(node.orelse) else node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.BinOp(kept, ast.Mult(), ast.Constant(int(1))):
                return kept
            case ast.BinOp(ast.Constant(int(1)), ast.Mult(), kept):
                return kept
            case ast.BinOp(ast.BinOp(a, ast.Mult(), b), ast.FloorDiv(), ast.Constant() as divisor):
                for kept, factor in ((a, b), (b, a)):
                    if ast.dump(factor) == ast.dump(divisor):
                        return kept
        return node
