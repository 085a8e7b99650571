"""The file's JSON Schema, for editors. It accepts whatever the loader does.

It checks keys, types, choices and bounds, and leaves the reading of "100/min" to the loader.
"""

import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema as core

from gateway.config.schema import Settings
from gateway.config.values import Surroundings

_VARIABLE = {"type": "string", "pattern": r"\$\{\w+"}
# The loader reads numbers and booleans from text too, since a variable can only stand in text.
_NUMERAL = {"type": "string", "pattern": r"^\s*[-+]?[0-9][0-9_.,\s]*\s*$"}
_TRUTH_WORDS = ("f", "t", "n", "y", "no", "yes", "off", "on", "false", "true")
_ANY_CASE = "|".join("".join(f"[{c}{c.upper()}]" for c in word) for word in _TRUTH_WORDS)
_TRUTH = [{"type": "string", "pattern": f"^(0|1|{_ANY_CASE})$"}, {"enum": [0, 1]}]
_SCALAR = {"type": ["string", "number"]}
_BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}
_WANTS_TEXT = re.compile('as text in quotes, such as "(.*)"')


def json_schema() -> dict[str, Any]:
    schema = Settings.model_json_schema(schema_generator=_AsWritten)
    return {"$schema": _AsWritten.schema_dialect, **schema, "title": "gateway.toml"}


class _AsWritten(GenerateJsonSchema):
    """Describes each value as the file has it, rather than as the loader returns it."""

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        """A bound on a value that has a validator arrives under pydantic's own name for it."""
        described = super().generate_inner(schema)
        for name in _BOUNDS.keys() & described.keys():
            described[_BOUNDS[name]] = described.pop(name)
        return described

    def function_plain_schema(self, schema: core.PlainValidatorFunctionSchema) -> JsonSchemaValue:
        """Asks the parser itself whether it takes a number, so that no list needs keeping."""
        parser: Any = schema["function"]
        info = [SimpleNamespace(context=Surroundings(Path()), data={})]
        try:
            parser["function"](0, *info * (parser["type"] == "with-info"))
        except ValueError as error:
            if wanted := _WANTS_TEXT.search(str(error)):
                return {"type": "string", "examples": [wanted[1]]}
        return dict(_SCALAR)

    def function_before_schema(self, schema: core.BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        """Such a function lets one item stand for a list, or a number for a table or for text."""
        full = self.generate_inner(schema["schema"])
        if full.get("type") == "array":
            return {"anyOf": [full["items"], full]}
        if full.get("type") == "string":
            return {"type": ["string", "number", "boolean"]}
        return {"anyOf": [full, dict(_SCALAR)]} if "$ref" in full else full

    def function_wrap_schema(self, schema: core.WrapValidatorFunctionSchema) -> JsonSchemaValue:
        """Such a function reads some text by itself, as "$0.50" for a count."""
        return {"anyOf": [self.generate_inner(schema["schema"]), {"type": "string"}]}

    def int_schema(self, schema: core.IntSchema) -> JsonSchemaValue:
        return {"anyOf": [super().int_schema(schema), _NUMERAL, _VARIABLE]}

    def float_schema(self, schema: core.FloatSchema) -> JsonSchemaValue:
        return {"anyOf": [super().float_schema(schema), _NUMERAL, _VARIABLE]}

    def bool_schema(self, schema: core.BoolSchema) -> JsonSchemaValue:
        return {"anyOf": [{"type": "boolean"}, _VARIABLE, *_TRUTH]}

    def literal_schema(self, schema: core.LiteralSchema) -> JsonSchemaValue:
        return {"anyOf": [super().literal_schema(schema), _VARIABLE]}

    def str_schema(self, schema: core.StringSchema) -> JsonSchemaValue:
        text = super().str_schema(schema)
        return {"anyOf": [text, _VARIABLE]} if "pattern" in text else text

    def nullable_schema(self, schema: core.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])  # TOML has no null

    def default_schema(self, schema: core.WithDefaultSchema) -> JsonSchemaValue:
        """Other defaults are held as they are after parsing, which a file could not always say."""
        if isinstance(schema.get("default"), bool | str):
            return super().default_schema(schema)
        return self.generate_inner(schema["schema"])

    def field_title_should_be_set(self, schema: object) -> bool:
        return False
