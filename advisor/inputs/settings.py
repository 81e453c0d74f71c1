"""The options of a check: the defaults, then `[tool.advisor]` in pyproject.toml, then what the caller gave."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field, ValidationError

from advisor.inputs.sizes import bytes_of
from advisor.model.base import AdvisorError
from advisor.model.job import Tier
from advisor.model.record import Record


class CheckSettings(Record):
    model_config = ConfigDict(strict=True, extra="forbid")

    budget: Annotated[float, Field(ge=0)] = 120
    timeout: Annotated[float, Field(ge=1)] = 180
    select: list[str] = Field(default_factory=list)
    ignore: list[str] = Field(default_factory=list)
    isolation: Tier | None = None
    allow_host: list[str] = Field(default_factory=list)
    nproc_per_node: Annotated[int | None, Field(ge=1)] = None
    fail_on: list[str] = Field(default_factory=list)
    memory: Annotated[str, AfterValidator(lambda size: bytes_of(size) and size)] | None = None


def settings_for(folder: Path, **given: Any) -> CheckSettings:
    """The settings that hold in `folder`. A value in `given` wins, unless it is None."""
    path, table = _nearest_table(folder.resolve())
    saved = _validated({key.replace("-", "_"): value for key, value in table.items()}, f"[tool.advisor] in {path}")
    given = {key: list(value) if isinstance(value, tuple) else value for key, value in given.items()}
    chosen = _validated({key: value for key, value in given.items() if value is not None}, "the options")
    ignore = [rule for rule in saved.ignore if rule not in chosen.select]
    return saved.model_copy(update={"ignore": ignore} | chosen.model_dump(exclude_unset=True))


def _nearest_table(folder: Path) -> tuple[Path | None, dict[str, Any]]:
    for path in filter(Path.is_file, (each / "pyproject.toml" for each in (folder, *folder.parents))):
        try:
            tools = tomllib.loads(path.read_text(encoding="utf-8-sig")).get("tool")
        except (OSError, ValueError) as error:
            raise AdvisorError(f"Cannot read the settings in {path}: {error}") from error
        if isinstance(tools, dict) and "advisor" in tools:
            if not isinstance(tools["advisor"], dict):
                raise AdvisorError(f"`tool.advisor` in {path} should be a table.")
            return path, tools["advisor"]
    return None, {}


def _validated(values: dict[str, Any], where: str) -> CheckSettings:
    try:
        return CheckSettings.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        key = str(first["loc"][0]).replace("_", "-")
        if first["type"] == "extra_forbidden":
            known = ", ".join(name.replace("_", "-") for name in CheckSettings.model_fields)
            raise AdvisorError(f"There is no setting `{key}`, as given in {where}. The settings are {known}.") from None
        problem = first["msg"].removeprefix("Input ").removeprefix("Value error, ")
        raise AdvisorError(f"`{key}` in {where} {problem}, and is {first['input']!r}.") from None
