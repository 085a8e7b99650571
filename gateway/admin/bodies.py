"""Reads and checks the JSON body of an admin call."""

import json
from typing import Annotated, TypeVar

from aiohttp import web
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from gateway.admin.common import AdminError
from gateway.config import values
from gateway.config.slips import invisible_character
from policies.model import SECOND

Model = TypeVar("Model", bound=BaseModel)


def _printable(text: str) -> str:
    if not (text := text.strip()).isprintable():
        if invisible := invisible_character(text, spaces=True):
            raise ValueError(f"it holds {invisible}, perhaps from a web page; retype it")
        raise ValueError("use printable characters, on one line")
    return text


_Text = Annotated[str, Field(max_length=200), AfterValidator(_printable)]
Name = Annotated[_Text, Field(min_length=1)]


class Reasoned(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    reason: _Text = ""


class Timed(Reasoned):
    seconds: values.Timeout | None = Field(default=None, alias="for")

    @property
    def length(self) -> int:
        return round((self.seconds or 0) * SECOND)


async def body_of(request: web.Request, model: type[Model]) -> Model:
    try:
        # A fraction stays text, since 1.000 may have been meant as a thousand.
        content = json.loads(await request.read(), parse_float=str)
        if isinstance(content, dict):
            return model.model_validate(content)
        problem = "the body must be a JSON object"
    except ValidationError as error:
        problem = first_problem(error)
    except (ValueError, RecursionError) as error:
        problem = f"the body is not valid JSON: {error}"
    raise AdminError(400, "bad_request", problem)


def first_problem(error: ValidationError) -> str:
    first = error.errors()[0]
    cause = first.get("ctx", {}).get("error") or first["msg"].lower()
    return f"{first['loc'][0] if first['loc'] else 'the body'}: {cause}"
