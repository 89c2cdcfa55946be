"""Serves generate.py's model over HTTP from Ray Serve replicas, each with one InferenceSession.

    pip install 'ray[serve]==2.61.*' tokenizers
    python examples/ray_serve.py models/smollm2-135m-int4 --replicas 2 --gpus 0.5
    curl localhost:8000 -d '{"prompt": "Once upon a", "tokens": 16}'

That starts a private cluster on this machine. On a cluster of your own, from this folder:

    serve run --working-dir . ray_serve:build model=/shared/model replicas=8 gpus=1

Ray balances the requests and replaces a replica that dies. A request that it was serving fails: send it again.
"""

import argparse
import asyncio
import contextlib
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse

from generate import Model

MANY_MACHINES = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # on Linux too


class Replica:
    def __init__(self, folder: Path) -> None:
        if os.environ.get(MANY_MACHINES) == "0":
            keep_replica_local()
        # Ray shows a replica only its own GPU. The model has one cache, so it gets one thread.
        self.model, self.thread = Model(folder), ThreadPoolExecutor(1)
        self.model.generate("Hello", 1)  # so that a replica that cannot run fails at its start

    async def __call__(self, request: Request) -> JSONResponse:
        try:
            body = await request.json()
            work = self.thread.submit(self.model.generate, body["prompt"], int(body.get("tokens", 64)))
            return JSONResponse({"text": await asyncio.wrap_future(work), "pid": os.getpid()})
        except (KeyError, TypeError, ValueError) as error:
            return JSONResponse({"error": f'send {{"prompt": TEXT, "tokens": N}}: {error!r}'}, 400)


def build(args: dict[str, Any]) -> Any:
    from ray import serve

    deployment = serve.deployment(
        Replica,
        num_replicas=int(args["replicas"]),
        max_ongoing_requests=1,
        ray_actor_options={"num_gpus": float(args["gpus"]), "num_cpus": 0},
    )
    return deployment.bind(Path(args["model"]).absolute())


def keep_ray_local(home: Path) -> None:
    """Ray reads these when it is imported. They keep it on the loopback interface, and from asking anyone anything."""
    os.environ |= {MANY_MACHINES: "0", "RAY_USAGE_STATS_ENABLED": "0"}
    # Even without usage statistics it asks the clouds' metadata servers where it is, unless this file says so.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.setdefault("PYTHONUSERBASE", str(Path.home() / ".local"))
    os.environ["HOME"] = str(home)


def keep_replica_local() -> None:
    """Ray 2.61 opens a replica's gRPC port on every interface, and has no setting for that."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


def main() -> None:
    parser = argparse.ArgumentParser(description="Serves a model from a private Ray cluster on this machine.")
    parser.add_argument("model")
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--gpus", type=float, default=1, help="for each replica: 0.5 shares one, 0 suits the emulator")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, contextlib.suppress(KeyboardInterrupt):
        keep_ray_local(Path(home))
        import ray
        from ray import serve

        ray.init(address="local", include_dashboard=False, object_store_memory=100 << 20)
        if (gpus := ray.cluster_resources().get("GPU", 0)) < args.replicas * args.gpus:
            parser.error(f"Ray found {gpus:g} GPUs; ask for fewer --replicas or --gpus")
        serve.start(http_options={"host": "127.0.0.1", "port": args.port})
        serve.run(build(vars(args)), blocking=True)


if __name__ == "__main__":
    main()
