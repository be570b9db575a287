"""A tool's schema as a grammar, for the parts of a call that are not written in JSON."""

from dataclasses import dataclass

from ....models.checkpoint.folder import Json
from ..schema import Schema, as_list, as_object
from .lark import ANY_TEXT, Lark, regex

_UNENFORCED = (
    *("$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "not", "if"),
    *("dependencies", "dependentRequired", "dependentSchemas", "propertyNames"),
    *("minProperties", "maxProperties", "patternProperties", "unevaluatedProperties"),
    *("contains", "prefixItems", "uniqueItems", "unevaluatedItems"),
)
_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_LEAP_DAY = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29"
_TIME = r"([01]\d|2[0-3])(:[0-5]\d){2}(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_FORMATS = {
    "date": f"{_DATE}|{_LEAP_DAY}",
    "time": _TIME,
    "date-time": f"({_DATE}|{_LEAP_DAY})T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[\w+-]+(\.[\w+-]+)*@[a-zA-Z0-9]+([.-][a-zA-Z0-9]+)*",
}


class UnsupportedKeywordError(Exception):
    def __init__(self, keyword: str) -> None:
        super().__init__(f"{keyword} cannot be enforced in this model's syntax for calls")


@dataclass(frozen=True)
class Member:
    key: str
    schema: Schema
    is_required: bool


@dataclass(frozen=True)
class Signature:
    """A tool as a grammar sees it. Unless it is strict, what cannot be enforced is ignored."""

    name: str
    schema: Schema
    strict: bool

    def json(self, lark: Lark, part: Schema | None = None) -> str:
        return lark.json((part or self.schema).standalone(), strict=self.strict)

    def branches(self, part: Schema) -> list[Json]:
        if self.strict:
            for node in (part.node, *part.branches):
                # Flattening lets a value match several branches of a oneOf.
                for keyword in ("oneOf",) if node not in part.branches else _UNENFORCED:
                    if node.get(keyword):
                        raise UnsupportedKeywordError(keyword)
        return part.branches

    def members(self, branch: Json) -> list[Member] | None:
        """An object's declared members, which are all that it gets. None leaves its keys open."""
        properties, required = as_object(branch.get("properties")), as_list(branch.get("required"))
        others = branch.get("additionalProperties")
        if not properties and not required and others is not False:
            return None
        nodes = properties | {str(key): others for key in required if str(key) not in properties}
        return [
            Member(key, self.schema.part(node), key in required)
            for key, node in nodes.items()
            if node is not False
        ]

    def string_limits(self, branch: Json) -> list[str]:
        """Terminals that a string must match, all of them."""
        limits: list[str] = []
        if "minLength" in branch or "maxLength" in branch:
            limits.append(f"/(?s:.){repeats(branch, 'minLength', 'maxLength')}/")
        if pattern := str(branch.get("pattern", "")):
            ends = pattern.endswith("$") and not pattern.endswith("\\$")
            inner = regex(pattern[: -1 if ends else None].removeprefix("^"))
            before, after = "" if pattern.startswith("^") else ANY_TEXT, "" if ends else ANY_TEXT
            limits.append(f"({before} {inner} {after})")
        if known := _FORMATS.get(str(branch.get("format"))):
            limits.append(regex(known))
        elif "format" in branch and self.strict:
            raise UnsupportedKeywordError(f"format {branch['format']!r}")
        return limits


def repeats(branch: Json, least: str, most: str, *, beyond: int = 0) -> str:
    """The quantifier for the bounds under two keywords, less `beyond` that are written apart."""
    bounds: list[int | str] = []
    for keyword, default in ((least, 0), (most, "")):
        bound = branch.get(keyword, default)
        if keyword in branch and type(bound) is not int:
            raise UnsupportedKeywordError(f"{keyword} {bound!r}")
        bounds.append(max(0, bound - beyond) if isinstance(bound, int) else bound)
    return f"{{{bounds[0]},{bounds[1]}}}"
