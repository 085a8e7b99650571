"""The shape of [responses]."""

from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, PlainValidator, ValidationInfo, field_validator

from gateway.config import values
from gateway.config.section import Section

FieldStyle = Literal["ratelimit", "ietf", "x-ratelimit"]

_LARGEST_PAGE = 256 * 1024
_NOT_AN_ID = {
    *("host", "connection", "content-length", "content-type", "transfer-encoding", "upgrade"),
    *("authorization", "cookie", "expect", "date", "retry-after"),
}


class Page(NamedTuple):
    text: str
    file: Path


def _page(value: object, info: ValidationInfo) -> Page:
    file = values.as_file(value, info)
    try:
        if file.stat().st_size > _LARGEST_PAGE:
            raise ValueError("it goes out with every refusal, so keep it under 256 KiB")
        return Page(file.read_text("utf-8-sig"), file)
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8 text; save it as UTF-8") from None


class Responses(Section):
    fields: values.ManyOrNone[FieldStyle] = Field(default=["ratelimit", "ietf"])
    errors: Literal["gateway", "problem", "openai"] = "gateway"
    page: Annotated[Page, PlainValidator(_page)] | None = None
    request_id: values.HeaderName | None = None

    @field_validator("request_id")
    @classmethod
    def _check_request_id(cls, name: str) -> str:
        if name.lower() in _NOT_AN_ID:
            raise ValueError('this header has another use; name one such as "X-Request-Id"')
        return name
