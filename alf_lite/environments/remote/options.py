"""``RemoteOptions``: the token, the certificates and the limits of a connection."""

import dataclasses
import os
from pathlib import Path
from typing import Annotated

from alf_lite.checks.errors import UserError
from alf_lite.checks.ranges import NonNegative, Positive, Range
from alf_lite.settings.declaring import configurable_in

TOKEN_VARIABLE = "ALF_LITE_TOKEN"


@configurable_in("alf_lite.environments.remote.wire")
@dataclasses.dataclass
class RemoteOptions:
    """How an environment, or a learner that collectors join, is served or reached.

    Args:
        token_file: holds the shared secret; by default it is the variable ``ALF_LITE_TOKEN``.
        certificate_file: switches TLS on, as a token needs beyond loopback. The server's chain or, for a client,
            the authority to trust.
        key_file: the server's private key.
        max_message_bytes: the largest message, in either direction.
        deadline_seconds: how long one call may take.
        reconnect_seconds: how long a client waits for a server that is away.
    """

    token_file: str | None = None
    certificate_file: str | None = None
    key_file: str | None = None
    max_message_bytes: Annotated[int, Range(1, 2**31 - 1)] = 4 * 2**20
    deadline_seconds: Positive = 30.0
    reconnect_seconds: NonNegative = 60.0

    def token(self) -> str:
        text = (
            read(self.token_file).decode("utf-8-sig", "replace") if self.token_file else os.getenv(TOKEN_VARIABLE, "")
        )
        token = text.strip()
        if not (token.isascii() and token.isprintable()) or (self.token_file and not token):
            raise UserError("a token must be one line of ASCII characters.")
        return token

    def grpc_options(self) -> list[tuple[str, int]]:
        return [(f"grpc.max_{way}_message_length", self.max_message_bytes) for way in ("send", "receive")]

    def check_size(self, what: str, size: int) -> None:
        if size > self.max_message_bytes:
            raise UserError(
                f"{what} takes {size:,} bytes, above the limit of {self.max_message_bytes:,}. "
                "Raise RemoteOptions.max_message_bytes at both ends."
            )


def read(path: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None
