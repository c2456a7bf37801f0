"""A real S3 server, SeaweedFS, on loopback.

It has two buckets: anyone may read `public`, and `private` needs `KEY` and `SECRET`.
"""

from __future__ import annotations

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

KEY, SECRET = "loopback-key", "loopback-secret"
NO_SERVER = "SeaweedFS is not installed: put `weed` on PATH or name it in OXE_TEST_WEED (conda-forge: seaweedfs)"
START_SECONDS = 120

_IDENTITIES = [
    {"name": "owner", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin", "Read", "List"]},
    {"name": "anonymous", "actions": ["Read:public", "List:public"]},
]
_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def find_weed() -> str | None:
    found = shutil.which(os.environ.get("OXE_TEST_WEED") or "weed")
    return found and os.path.abspath(found)


class S3Server:
    """A context manager. The data goes in a temporary folder inside `parent`."""

    def __init__(self, parent: Path | None = None) -> None:
        self._parent = parent

    def __enter__(self) -> S3Server:
        weed = find_weed()
        if weed is None:
            raise RuntimeError(NO_SERVER)
        with ExitStack() as stack:
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="weed-", dir=self._parent)))
            (home / "s3.json").write_text(json.dumps({"identities": _IDENTITIES}))
            self._ports = dict(zip(_PORTS, _free_ports(len(_PORTS)), strict=True))
            self.port = self._ports["s3.port"]
            self.endpoint = f"http://127.0.0.1:{self.port}"
            self._log = home / "log"
            command = [
                *(weed, "server", "-s3", "-dir=.", "-s3.config=s3.json", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
                *("-master.telemetry=false", "-master.peers=none", "-s3.port.iceberg=0", "-volume.minFreeSpace=0"),
                *("-volume.max=64", "-master.electionTimeout=1s", "-master.volumeSizeLimitMB=1024"),
                *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
                *(f"-{name}={port}" for name, port in self._ports.items()),
            ]
            # `setpriv` has the kernel kill the server even if this process is killed outright.
            tie = ["setpriv", "--pdeathsig", "KILL"] if shutil.which("setpriv") else []
            environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
            with self._log.open("wb") as log:
                self._process = subprocess.Popen([*tie, *command], cwd=home, env=environment, stdout=log, stderr=log)
            stack.callback(self._stop)
            self._client = _client(self.endpoint)
            stack.callback(self._client.close)
            self._await_service()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def put(self, address: str, content: Any, **metadata: str) -> None:
        """Stores bytes or a file at `bucket/key`."""
        bucket, _, key = address.partition("/")
        self._client.put_object(Bucket=bucket, Key=key, Body=content, **metadata)

    def upload(self, folder: Path, address: str) -> str:
        """Copies a folder's content to `bucket/prefix`, and returns its URL."""

        def put_file(path: Path) -> None:
            self.put(f"{address}/{path.relative_to(folder).as_posix()}", path.read_bytes())

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(put_file, filter(Path.is_file, sorted(folder.rglob("*")))))
        return f"s3://{address}"

    def _await_service(self) -> None:
        from botocore.exceptions import BotoCoreError, ClientError

        deadline = time.monotonic() + START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                present = {bucket["Name"] for bucket in self._client.list_buckets()["Buckets"]}
                for bucket in ("public", "private"):
                    if bucket not in present:
                        self._client.create_bucket(Bucket=bucket)
                    self.put(f"{bucket}/ready", b"1" * 2**16)  # needs a volume, the last thing to come up
                return
            except (BotoCoreError, ClientError):
                time.sleep(0.2)
        raise RuntimeError(f"SeaweedFS did not start:\n{self._log.read_text(errors='replace')[-2000:]}")

    def _stop(self) -> None:
        self._process.kill()
        self._process.wait()
        for name, port in self._ports.items():  # no option moves these
            if name.endswith(".grpc"):
                Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _client(endpoint: str) -> Any:
    import botocore.config
    import botocore.session

    config = botocore.config.Config(
        retries={"total_max_attempts": 1}, read_timeout=60, proxies={}, s3={"payload_signing_enabled": False}
    )
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    return botocore.session.Session().create_client("s3", "us-east-1", endpoint_url=endpoint, config=config, **keys)
