"""What AttnGAN needs to run on today's Python, PyTorch and libraries. None of it is modegan's."""

import ast
import functools
import pickle
from typing import Any

from PIL import ImageFont


def modernize(tree: ast.Module) -> ast.Module:
    """Respells old idioms where they occur. A file that has none comes back as it was."""
    return ast.fix_missing_locations(_Modernize().visit(tree))


def font(name: str, size: int) -> Any:
    """The captions in its pictures ask for a font from Pillow's source tree."""
    try:
        return ImageFont.truetype(name, size)
    except OSError:
        return ImageFont.load_default(size)


unpickle = functools.partial(pickle.load, encoding="latin1")  # Python 2 wrote the data's pickles.


def _ours(name: str) -> ast.expr:
    return _parse(f"__import__({__name__!r}, fromlist=['_']).{name}")


def _parse(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


class _Modernize(ast.NodeTransformer):
    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.Subscript(ast.Attribute(loss, "data"), ast.Constant(0), ast.Load()):
                return ast.Call(ast.Attribute(loss, "item", ast.Load()), [], [])
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        options = {keyword.arg: keyword for keyword in node.keywords}
        match ast.unparse(node.func).split("."):
            case ["xrange"]:
                node.func = _parse("range")
            case [*_, "iteritems" | "has_key" | "next" as old] if isinstance(
                node.func, ast.Attribute
            ):
                names = {"iteritems": "items", "has_key": "__contains__", "next": "__next__"}
                node.func.attr = names[old]
            case [_, "read()", "decode"]:  # Text files give text.
                return node.func.value
            case ["yaml", "load"] if len(node.args) + len(options) == 1:
                node.func.attr = "safe_load"
            case ["pickle", "load"] if not options:
                node.func = _ours("unpickle")
            case ["ImageFont", "truetype"]:
                node.func = _ours("font")
            case [*_, "crop"]:  # Pillow refuses NumPy's integers.
                node.args = [_parse(f"tuple(map(int, {ast.unparse(node.args[0])}))")]
            case ["transforms", "Scale"]:
                node.func.attr = "Resize"
            case ["torch", "ByteTensor"]:  # Masks must be boolean.
                return ast.Call(ast.Attribute(node, "bool", ast.Load()), [], [])
            case [*_, "read_csv"] if "delim_whitespace" in options:
                node.keywords.remove(options["delim_whitespace"])
                node.keywords.append(ast.keyword("sep", ast.Constant(r"\s+")))
            case [*_, "pyramid_expand"] if "channel_axis" not in options:
                node.keywords = [k for k in node.keywords if k.arg != "multichannel"]
                node.keywords.append(ast.keyword("channel_axis", ast.Constant(-1)))
            case ["models", "inception_v3"]:
                node.keywords.append(ast.keyword("init_weights", ast.Constant(False)))
            case ["model_zoo", "load_url"]:
                # The DAMSM checkpoint overwrites every weight of this download.
                return _parse("model.state_dict()")
        return node
