"""Serve one replica of an environment over gRPC, until Ctrl-C or SIGTERM."""

import argparse
import contextlib
import functools
import signal

from alf_lite.bin import command
from alf_lite.errors import UserError

parser = command.parser_for("serve-env", __doc__)
command.add_conf_flag(parser)
parser.add_argument("--host", default="127.0.0.1", help="any address but loopback needs a token and TLS")
parser.add_argument("--port", type=command.count, default=50051, help="0 takes a free one")
parser.add_argument("--render", action="store_true", help="also serve rendered frames, for play")
parser.add_argument("--token_file", metavar="FILE", help="the token that clients must send; by default $ALF_LITE_TOKEN")
parser.add_argument("--certificate_file", metavar="FILE", help="a PEM certificate chain, which switches TLS on")
parser.add_argument("--key_file", metavar="FILE", help="that certificate's private key")


@command.entry_point(parser)
def main(flags: argparse.Namespace) -> None:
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
        options = RemoteOptions(**{name: path for name, path in vars(flags).items() if name.endswith("_file") and path})
        server = EnvironmentServer(functools.partial(make, **rendering), flags.host, flags.port, options)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with contextlib.closing(server), contextlib.suppress(KeyboardInterrupt):
            print(f"Serving on {server.address}", flush=True)
            server.wait()


if __name__ == "__main__":
    raise SystemExit(main())
