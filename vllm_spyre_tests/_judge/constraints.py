"""Whether structured output obeys its constraint."""

import contextlib
import json

import pydantic_core
import regex

from vllm_spyre_tests._data.scenarios import Constraint

_MAY_YET_HOLD = ("required", "minItems", "minProperties", "minimum", "anyOf", "oneOf")
_OPENINGS = {"object": "{", "array": "[", "string": '"'}


def breach(constraint: Constraint, text: str, whole: bool) -> str | None:
    """Text that `max_tokens` cut off is not `whole`. It must be the start of something valid."""
    if (choices := constraint.choice) is not None:
        fits = text in choices if whole else any(choice.startswith(text) for choice in choices)
        return None if fits else f"is not one of {list(choices)}"
    if (pattern := constraint.regex) is not None:
        return (
            None
            if regex.fullmatch(pattern, text, partial=not whole)
            else f"does not match {pattern}"
        )

    import jsonschema

    schema = constraint.json_schema or {}
    try:
        if whole:
            jsonschema.validate(json.loads(text), schema)
        elif not text.lstrip().startswith(_OPENINGS.get(str(schema.get("type")), "")):
            return f"does not start a JSON {schema['type']}"
        else:
            start = pydantic_core.from_json(text, allow_partial=True)
            errors = jsonschema.Draft202012Validator(schema).iter_errors(start)
            if wrong := next((e for e in errors if e.validator not in _MAY_YET_HOLD), None):
                raise wrong
            with contextlib.suppress(ValueError):
                if text.strip()[json.JSONDecoder().raw_decode(text.strip())[1] :]:
                    return "goes on after its JSON"
    except ValueError as error:
        return f"is not JSON: {error}"
    except jsonschema.ValidationError as error:
        return f"breaks the schema: {error.message}"
    return None
