"""The signature that shows that this user wrote a run's conf. Its key never leaves the user's data folder."""

import contextlib
import hmac
import os
import secrets
import tempfile
from collections.abc import Iterable
from pathlib import Path

import platformdirs

from alf_lite.settings import reading
from alf_lite.settings.reading import Binding, Import, Signature, Statement


def key_file() -> Path:
    return platformdirs.user_data_path("alf_lite") / "signing_key"


def signed(text: str) -> str:
    """A conf's text with its signature. Where no key can be kept, as in a read-only home, it has none."""
    with contextlib.suppress(OSError):
        _make_key()
    digest = _digest(reading.read_text(text, "the run's conf"))
    return f"{text}{reading.SIGNATURE}{digest}\n" if digest else text


def unsigned(text: str) -> str:
    return "".join(line for line in text.splitlines(keepends=True) if not line.startswith(reading.SIGNATURE))


def is_signed(statements: list[Statement]) -> bool:
    digest = _digest(statements)
    given = (each.digest for each in statements if isinstance(each, Signature))
    return bool(digest) and any(hmac.compare_digest(each.encode(), digest.encode()) for each in given)


def _digest(statements: Iterable[Statement]) -> str:
    """Of all that could choose code. A user may edit numbers and switches, and the run is still theirs."""
    lines = [
        each.text if isinstance(each, Import) else str(each)
        for each in statements
        if not (isinstance(each, Signature) or (isinstance(each, Binding) and _is_numbers(each.value)))
    ]
    try:
        key = key_file().read_bytes()
    except OSError:
        return ""
    return hmac.new(key, repr(lines).encode(), "sha256").hexdigest() if key else ""


def _is_numbers(value: object) -> bool:
    return all(map(_is_numbers, value)) if isinstance(value, list | tuple) else isinstance(value, int | float | None)


def _make_key() -> None:
    """Of runs that start together, the first to link its key wins, and all of them read that one."""
    if not (path := key_file()).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as file:  # Only its owner can read it.
            file.write(secrets.token_hex(32).encode())
            os.link(file.name, path)
