"""Serve one replica of an environment over gRPC, until Ctrl-C or SIGTERM."""

import argparse
import contextlib
import functools
import signal
import sys
from collections.abc import Sequence

from alf_lite.bin import command
from alf_lite.errors import UserError

_FILES = {
    "token_file": "holds the token that clients must send; by default it is the variable ALF_LITE_TOKEN",
    "certificate_file": "a PEM certificate chain, which switches TLS on",
    "key_file": "that certificate's private key",
}


def make_parser() -> argparse.ArgumentParser:
    parser = command.parser_for("serve_env", __doc__)
    command.add_conf_flag(parser)
    parser.add_argument("--host", default="127.0.0.1", help="any address but loopback needs a token")
    parser.add_argument("--port", type=command.count, default=50051, help="0 takes a free one")
    parser.add_argument("--render", action="store_true", help="also serve pictures, for play")
    for name, meaning in _FILES.items():
        parser.add_argument(f"--{name}", metavar="FILE", help=meaning)
    return parser


def serve(flags: argparse.Namespace) -> None:
    if not (flags.env or flags.conf):
        raise UserError("name an environment, with --env ID or --conf FILE.")
    if flags.port > 65535:
        raise UserError(f"a port is at most 65535, not {flags.port}.")
    conf = command.read_conf(flags.conf, flags)

    from alf_lite.environments.create import create_environment
    from alf_lite.environments.remote.server import EnvironmentServer
    from alf_lite.environments.remote.wire import RemoteOptions

    rendering = {"render_mode": "rgb_array"} if flags.render else {}
    make = functools.partial(create_environment, addresses=(), eval_addresses=(), seed=flags.seed, batch_size=1)
    with conf.applied():
        options = RemoteOptions(**{name: getattr(flags, name) for name in _FILES if getattr(flags, name)})
        server = EnvironmentServer(functools.partial(make, **rendering), flags.host, flags.port, options)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with contextlib.closing(server), contextlib.suppress(KeyboardInterrupt):
            print(f"Serving on {server.address}", flush=True)
            server.wait()


def main(argv: Sequence[str] | None = None) -> int:
    return command.run_command(serve, make_parser().parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
