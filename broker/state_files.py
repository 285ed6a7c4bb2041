"""The small JSON files of a state folder.

Every command and the watchdog read some, so these do without pydantic, which is slow to import.
"""

import json
import typing
from dataclasses import asdict, dataclass, fields
from typing import Any, TypeVar

T = TypeVar("T", bound="StateFile")


@dataclass(frozen=True)
class StateFile:
    def dumps(self) -> str:
        return json.dumps(
            {name: value for name, value in asdict(self).items() if value is not None}
        )

    @classmethod
    def loads(cls: type[T], text: str) -> T:
        """Raises ValueError if the text is damaged. Fields from a later release are ignored."""
        stored = json.loads(text)
        types: dict[str, Any] = {each.name: each.type for each in fields(cls)}
        try:
            found = cls(**{name: value for name, value in stored.items() if name in types})
        except (AttributeError, TypeError) as error:
            raise ValueError(error) from None
        for name, kind in types.items():
            container = typing.get_origin(kind)
            if not isinstance(
                getattr(found, name), container if container in (list, dict) else kind
            ):
                raise ValueError(f"{name} has the wrong type")
        return found
