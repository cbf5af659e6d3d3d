import json
import os
import shutil
import socket
import subprocess
import time
import uuid

import pytest
from helpers import free_port
from pyarrow import fs

KEY, SECRET = "for-tests", "for-tests-only"


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """SeaweedFS on loopback. The client gets its endpoint, region and keys, and asks no metadata address."""
    if not (shutil.which("weed") or os.environ.get("CI")):
        pytest.skip("needs SeaweedFS's weed on the PATH")
    home, admin = tmp_path_factory.mktemp("s3"), {"name": "tests", "actions": ["Admin", "Read", "Write", "List"]}
    admin["credentials"] = [{"accessKey": KEY, "secretKey": SECRET}]
    (home / "s3.json").write_text(json.dumps({"identities": [admin]}))
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    flags = ports | {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false", "s3.port.iceberg": 0}
    flags |= {"dir": home, "s3": "true", "s3.config": home / "s3.json", "master.peers": "none"}
    flags |= {"master.volumeSizeLimitMB": 64, "volume.max": 100}
    variables = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}", "AWS_EC2_METADATA_DISABLED": "true"}
    variables |= {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_DEFAULT_REGION": "us-east-1"}
    command = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
    with (
        subprocess.Popen(command, cwd=home, stderr=subprocess.DEVNULL) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        try:
            patch.delenv("AWS_ENDPOINT_URL_S3", raising=False)
            for name, value in variables.items():
                patch.setenv(name, value)
            _wait_for(ports["s3.port"])
            yield fs.S3FileSystem(endpoint_override=variables["AWS_ENDPOINT_URL"], allow_bucket_creation=True)
        finally:
            server.kill()


def _wait_for(port):
    for _ in range(600):
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    raise TimeoutError("SeaweedFS did not start")


class Bucket:
    def __init__(self, system):
        self.system, self.name = system, uuid.uuid4().hex
        self.url = f"s3://{self.name}"
        system.create_dir(self.name)

    def put(self, key, content):
        with self.system.open_output_stream(f"{self.name}/{key}", compression=None) as file:
            file.write(content)

    def put_folder(self, key, folder):
        for file in folder.rglob("*.*"):
            self.put(f"{key}/{file.relative_to(folder)}", file.read_bytes())

    def names(self, key):
        return sorted(each.base_name for each in self.system.get_file_info(fs.FileSelector(f"{self.name}/{key}")))


@pytest.fixture
def bucket(s3_server):
    return Bucket(s3_server)
