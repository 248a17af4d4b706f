"""Serve a policy to robots. It speaks openpi's websocket protocol, and compiles before it listens."""

import argparse
import contextlib
import os
import signal

from trackway import flags
from trackway.errors import TrackwayError
from trackway.extras import needs_extra

_KEY_VARIABLE = "TRACKWAY_API_KEY"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"{flags.OVERRIDES_HELP} docs/serving.md lists them."
    parser.add_argument("run", metavar="RUN", help="a run, or one checkpoint folder")
    parser.add_argument("--host", default="127.0.0.1", help="the address (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one (default: 8000)")
    parser.add_argument("--dataset", metavar="NAME", help="after a mixture, whose units to use")
    parser.add_argument("--config", metavar="FILE", help="the server's settings, as .json or .py")
    keys = parser.add_mutually_exclusive_group()
    keys.add_argument(
        "--api-key",
        metavar="KEY",
        help=f"what clients must send; ${_KEY_VARIABLE} keeps it out of the process list",
    )
    keys.add_argument(
        "--no-api-key", action="store_true", help="serve other machines without asking for a key"
    )
    flags.add_plugin_flag(parser)
    parser.set_defaults(overrides={})


def run(parsed: argparse.Namespace) -> None:
    from trackway import checkpoints, load_policy
    from trackway.config import parse
    from trackway.serving.config import ServeConfig

    overrides = flags.typed(parsed.overrides, ServeConfig)
    config = parse(ServeConfig, flags.override(flags.read_config(parsed.config), overrides))
    if parsed.api_key == "":
        raise TrackwayError("--api-key is empty, and would let anyone in. Give it a value.")
    key = None if parsed.no_api_key else parsed.api_key or os.environ.get(_KEY_VARIABLE)
    with needs_extra("serve"):
        from trackway.serving.server import PolicyServer, address_to_bind
    address_to_bind(
        parsed.host, parsed.port, bool(key) or parsed.no_api_key
    )  # before the slow part
    flags.import_plugins(parsed.plugin)
    execution = None
    if config.execution:
        saved = checkpoints.read_saved_spec(checkpoints.find_checkpoint(parsed.run))
        execution = saved["execution"] | config.execution
    policy = load_policy(parsed.run, parsed.dataset, execution)
    server = PolicyServer(policy, config, parsed.host, parsed.port, key, parsed.no_api_key)
    described = server.metadata
    fields = [f"{name} {list(field['shape'])}" for name, field in described["observation"].items()]
    fields += ["goal"] * bool(described["goal"]) + ["prompt"] * described["needs_prompt"]
    rate = f" at {described['fps']:g} Hz" if described["fps"] else ""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        print(f"Requests hold {', '.join(fields)}.")
        print(
            f"Replies hold actions [{described['chunk_length']}, {described['action_dim']}]{rate}."
        )
        print(f"Serving {parsed.run} on {server.url}", flush=True)
        server.serve_forever()
