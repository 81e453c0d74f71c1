"""Describes the machine, and keeps secrets out of what a report says about the command."""

import contextlib
import os
import platform
import re
import shutil
from pathlib import Path
from typing import Any

from advisor.launch import host
from advisor.model.job import Tier
from advisor.model.recording import Settings
from advisor.model.report import Environment, Report

SECRET_NAME = r"(?:token|secret|passw(?:or)?d|pwd|credentials?|auth|(?:api|access|private|wandb)[-_]?key|\bkey)"
SECRET_VALUE = re.compile(r"\b(?:hf_|sk-|ghp_|github_pat_|xox[bp]-|AKIA)[\w-]{12,}|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)")
MASK = "***"


def describe(settings: Settings | None, tier: Tier) -> Environment:
    return Environment(
        python=platform.python_version(),
        torch=settings.torch if settings else None,
        platform=f"{platform.system()} {platform.machine()}",
        cpu=_cpu_name(),
        cores=host.usable_cores(),
        memory_bytes=host.total_memory(),
        shared_memory_bytes=shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else None,
        gpu=settings.gpu.name if settings and settings.gpu else None,
        isolation=tier,
    )


def masked(command: list[str]) -> list[str]:
    words = []
    for previous, word in zip(["", *command], command, strict=False):
        if re.fullmatch(rf"-[\w.-]*{SECRET_NAME}", previous, re.I) and not word.startswith("-"):
            word = MASK
        words.append(SECRET_VALUE.sub(MASK, re.sub(rf"^([\w.+-]*{SECRET_NAME}=).+", rf"\1{MASK}", word, flags=re.I)))
    return words


def _secrets(command: list[str]) -> list[str]:
    """Values that a traceback or a printed line might quote."""
    pairs = zip(command, masked(command), strict=True)
    values = [word.partition("=")[2] or word for word, shown in pairs if word != shown]
    values += [value for name, value in os.environ.items() if _names_a_secret(name)]
    return [value for value in values if len(value) >= 8]


def holds_a_secret(text: str, command: list[str]) -> bool:
    """A name such as `hf_dataset_loader` looks like a token, but has no capital letter."""
    has_token = any(found != found.lower() or ":" in found for found in SECRET_VALUE.findall(text))
    return has_token or masked(command) != command or any(secret in text for secret in _secrets(command))


def _names_a_secret(variable: str) -> bool:
    return variable not in ("PWD", "OLDPWD") and bool(re.search(rf"{SECRET_NAME}$", variable, re.I))


def _replaced(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, MASK)
    return SECRET_VALUE.sub(MASK, text)


def _cpu_name() -> str | None:
    with contextlib.suppress(OSError):
        if name := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return name[1]
    return platform.processor() or None


def with_secrets_masked(report: Report) -> Report:
    """Edits are left alone, because they must apply. They hold only what a fix wrote."""

    def clean(value: Any, key: str = "") -> Any:
        if key in ("edits", "root", "source_digests"):
            return value
        if key == "command" and value:
            return masked(value)
        if isinstance(value, dict):
            return {name: clean(inner, name) for name, inner in value.items()}
        if isinstance(value, list | tuple):
            return [clean(inner) for inner in value]
        return _replaced(value, secrets) if isinstance(value, str) else value

    secrets = _secrets(report.command)
    return Report.model_validate(clean(report.model_dump()))
