"""`--data benchmark:NAME`, against a loopback server and a local Kaggle cache."""

import hashlib
import os
import re
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import kagglehub
import pandas as pd
import pytest
from conftest import run_cli, run_cli_expecting_error

from red.config import resolve
from red.data import benchmark, downloads
from red.data.benchmark import count_missing, read_benchmark, read_index
from red.data.manifest import build_manifest
from red.data.synthetic import write_faces
from red.errors import RedError
from red.files import hash_file, read_csv

KAGGLE_HANDLE = "owner/faces/versions/2"
IMAGE_COUNT = 12
HTTP_COUNT = 10


class ResponseHandler(BaseHTTPRequestHandler):
    """Serves `server.responses`: bytes, an HTTP status, or a function of the handler."""

    def do_GET(self):
        name = unquote(self.path[1:])
        self.server.requested_names.append(name)
        response = self.server.responses[name]
        if callable(response):
            response(self)
        elif isinstance(response, int):
            self.send_error(response)
        else:
            self.send_body(response, len(response))

    def send_body(self, body, declared_size):
        self.send_response(200)
        self.send_header("Content-Length", str(declared_size))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class LoopbackServer(ThreadingHTTPServer):
    request_queue_size = 32

    def __init__(self):
        super().__init__(("127.0.0.1", 0), ResponseHandler)
        self.responses = {}
        self.requested_names = []
        self.kaggle_handles = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture(scope="module")
def image_paths(tmp_path_factory):
    directory = write_faces(tmp_path_factory.mktemp("images"), IMAGE_COUNT // 2, size=32, seed=7)
    return sorted(directory.glob("*/*.png"))


@pytest.fixture
def server(image_paths, tmp_path, monkeypatch):
    """Publish the benchmark `tiny`: `HTTP_COUNT` images on the server, and the others on Kaggle."""
    server = LoopbackServer()
    rows = []
    for index, path in enumerate(image_paths):
        content = path.read_bytes()
        row = {"source": f"{path.parent.name}_faces", "label": path.parent.name, "split": "test"}
        row |= {"terms": "CC0", "bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        if index < HTTP_COUNT:
            row |= {"address": f"http://127.0.0.1:{server.server_port}", "file": f"a b/#{index}+é.png"}
            server.responses[row["file"]] = content
        else:
            row |= {"address": f"kaggle:{KAGGLE_HANDLE}", "file": f"{index}.png"}
            for split, split_content in {"test": content[::-1], "train": content}.items():
                (tmp_path / "kaggle" / split).mkdir(parents=True, exist_ok=True)
                (tmp_path / "kaggle" / split / row["file"]).write_bytes(split_content)
        rows.append(row)

    def download_dataset(handle):
        server.kaggle_handles.append(handle)
        return tmp_path / "kaggle"

    columns = read_index("faces-v1").columns.drop("path")
    pd.DataFrame(rows).reindex(columns=columns).to_csv(tmp_path / "tiny.csv", index=False)
    monkeypatch.setattr(benchmark, "INDEX_DIRECTORY", tmp_path)
    monkeypatch.setattr(kagglehub, "dataset_download", download_dataset)
    monkeypatch.setattr(downloads, "RETRY_POLICY", downloads.RETRY_POLICY.new(backoff_factor=0))
    monkeypatch.setenv("RED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.stop()


def get_name(server, index):
    return list(server.responses)[index]


def expire_markers():
    for marker_path in Path(os.environ["RED_CACHE"]).rglob("*.unavailable"):
        os.utime(marker_path, (0, time.time() - benchmark.RETRY_INTERVAL_SECONDS - 1))


def test_the_shipped_index_is_well_formed():
    index = read_index("faces-v1")
    address_pattern = (
        r"https://raw\.githubusercontent\.com/[\w.-]+/[\w.-]+/[0-9a-f]{40}|kaggle:.+/versions/\d+"
    )
    assert index.address.str.fullmatch(address_pattern).all()
    assert index.sha256.str.fullmatch("[0-9a-f]{64}").all()
    assert index.path.is_unique
    assert index.bytes.between(1000, 10**7).all()
    assert index[["source", "family", "terms", "file"]].notna().all(axis=None)
    assert set(index.label) == {"real", "fake", "deepfake"}
    assert (index.groupby("source")[["label", "unseen", "terms"]].nunique() == 1).all(axis=None)


def test_an_unknown_benchmark_lists_the_known_ones():
    assert "expected one of faces-v1" in run_cli_expecting_error("audit", "benchmark:../faces")


def test_the_benchmark_is_downloaded_once_with_its_terms(server, image_paths, capfd):
    manifest = build_manifest(resolve(data="benchmark:tiny"))
    expected_labels = {hash_file(path): path.parent.name for path in image_paths}
    assert dict(zip(manifest.sha, manifest.name)) == expected_labels
    assert "fake_faces, real_faces: CC0" in capfd.readouterr().err
    assert count_missing("demo,benchmark:tiny")[["expected", "missing"]].sum().tolist() == [IMAGE_COUNT, 0]
    assert build_manifest(resolve(data="benchmark:tiny")).equals(manifest)
    assert len(server.requested_names) == HTTP_COUNT
    assert server.kaggle_handles == [KAGGLE_HANDLE]


def test_downloads_are_parallel(server):
    barrier = threading.Barrier(4, timeout=10)

    def make_response(content):
        def respond(handler):
            barrier.wait()
            handler.send_body(content, len(content))

        return respond

    for name in list(server.responses)[:4]:
        server.responses[name] = make_response(server.responses[name])
    assert len(read_benchmark("tiny")) == IMAGE_COUNT


def test_a_corrupt_cached_file_is_downloaded_again(server):
    path = Path(read_benchmark("tiny").path[0])
    content = path.read_bytes()
    path.write_bytes(content[::-1])
    read_benchmark("tiny")
    assert path.read_bytes() == content
    assert server.requested_names[HTTP_COUNT:] == [get_name(server, 0)]


@pytest.mark.parametrize("failure", [403, 429, 503, lambda handler: handler.send_body(b"\x89PNG", 1000)])
def test_a_temporary_failure_is_an_error_and_the_next_run_resumes(server, failure):
    name = get_name(server, HTTP_COUNT - 1)
    content = server.responses[name]
    server.responses[name] = failure
    with pytest.raises(RedError, match=f"Cannot download {re.escape(name)} from 127.0.0.1"):
        read_benchmark("tiny")
    server.responses[name] = content
    server.requested_names.clear()
    assert len(read_benchmark("tiny")) == IMAGE_COUNT
    assert server.requested_names == [name]


def test_overload_is_retried(server):
    name = get_name(server, 0)
    content = server.responses[name]

    def fail_once(handler):
        server.responses[name] = content
        handler.send_error(429)

    server.responses[name] = fail_once
    assert len(read_benchmark("tiny")) == IMAGE_COUNT


def test_an_oversized_response_is_not_read_to_its_end(server):
    sent_megabytes = []

    def stream_gigabyte(handler):
        handler.send_body(b"", 2**30)
        try:
            for index in range(2**10):
                handler.wfile.write(bytes(2**20))
                sent_megabytes.append(index)
        except ConnectionError:
            pass

    server.responses[get_name(server, 0)] = stream_gigabyte
    assert len(read_benchmark("tiny")) == IMAGE_COUNT - 1
    assert len(sent_megabytes) < 64


def test_an_offline_first_run_fails_before_kaggle_and_marks_nothing(server, tmp_path):
    server.stop()
    assert "Check the network" in run_cli_expecting_error("audit", "benchmark:tiny")
    assert server.kaggle_handles == []
    assert list(tmp_path.rglob("*.unavailable")) == []


def test_unavailable_images_are_counted_and_requested_again_after_a_day(server, tmp_path):
    original_responses = dict(server.responses)
    server.responses[get_name(server, 0)] = 404
    server.responses[get_name(server, 1)] = original_responses[get_name(server, 2)]
    (tmp_path / f"kaggle/train/{HTTP_COUNT}.png").unlink()
    assert len(read_benchmark("tiny")) == IMAGE_COUNT - 3
    assert count_missing("benchmark:tiny").missing.tolist() == [2, 1]
    server.responses = original_responses
    assert len(read_benchmark("tiny")) == IMAGE_COUNT - 3
    assert len(server.requested_names) == HTTP_COUNT
    expire_markers()
    assert len(read_benchmark("tiny")) == IMAGE_COUNT - 1


def test_an_incomplete_cache_works_offline(server):
    server.responses[get_name(server, 0)] = 410
    expected = read_benchmark("tiny")
    server.stop()
    expire_markers()
    assert read_benchmark("tiny").equals(expected)


def test_a_benchmark_with_no_available_image_is_an_error(server, tmp_path):
    server.responses = dict.fromkeys(server.responses, 404)
    shutil.rmtree(tmp_path / "kaggle/train")
    assert "12 of 12 images are missing" in run_cli_expecting_error("audit", "benchmark:tiny")


def test_eval_says_that_the_benchmark_is_incomplete(server, checkpoint, capsys):
    server.responses[get_name(server, 0)] = 404
    run_cli("eval", checkpoint, "--data", "benchmark:tiny", "--no-attack", "--outdir", "scores")
    assert (
        "benchmark:tiny is incomplete: 1 of 12 images are missing (fake_faces 1)" in capsys.readouterr().out
    )
    metrics = read_csv("scores/metrics.csv")
    assert metrics.loc[0, ["n", "expected", "missing", "data"]].tolist() == [11, 12, 1, "benchmark:tiny"]
