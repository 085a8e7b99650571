"""What every table of the file has in common."""

from collections.abc import Iterator
from typing import Self

from pydantic import BaseModel, ConfigDict, model_validator

Key = tuple[str | int, ...]
Conflict = tuple[Key, str]  # a key within the table, and the fix


class Conflicts(ValueError):
    def __init__(self, conflicts: list[Conflict]) -> None:
        self.conflicts = conflicts


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    def conflicts(self) -> Iterator[Conflict]:
        """Values that are fine alone and wrong together."""
        return iter(())

    def given(self, *names: str) -> list[str]:
        return [name for name in names if name in self.model_fields_set]

    @model_validator(mode="after")
    def _report_conflicts(self) -> Self:
        if conflicts := list(self.conflicts()):
            raise Conflicts(conflicts)
        return self
