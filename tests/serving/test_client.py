"""The remote client's retries, versions and model ids, against a server that runs no model."""

import json
import socket
import threading
from concurrent.futures import Future
from pathlib import Path

import pytest
from PIL import ExifTags, Image

import tfedge
from tests.serving.servers import (
    INVALID_MARKER,
    SERVICES,
    Deployment,
    FakeServer,
    FakeSession,
    create_fake_outputs,
    parametrize_protocols,
)
from tests.support import create_test_image, encode_test_image, save_test_image
from tfedge.serving.protocol import parse_outputs

PNG = encode_test_image(create_test_image(32, 32))


@pytest.fixture(name="server")
def start_server():
    with FakeServer(FakeSession()) as server:
        yield server


@pytest.fixture(name="run_job")
def create_job_runner(cli, monkeypatch, tmp_path):
    """Return a function that runs a job on three files, and counts those that it processed."""
    monkeypatch.chdir(tmp_path)
    for seed in range(3):
        save_test_image(Path(f"in/{seed}.jpg"), create_test_image(seed=seed), comment="private")

    def run_job(url):
        options = "--server", url, "--out", "results.jsonl", "--masks", "masks"
        status, output, errors = cli("detect", "in", *options)
        assert status == 0, errors
        return len(output.splitlines())

    return run_job


@parametrize_protocols
def test_pinned_version_is_served_after_a_new_export(server, protocol):
    path = {"http": "/v1/models/tfedge/versions/", "grpc": "/tfedge/"}[protocol]
    server.versions = [1, 2]
    assert tfedge.load(f"{server.urls[protocol]}{path}1").detect(PNG).score == 0.25
    with pytest.raises(tfedge.ServerError, match="Servable not found"):
        tfedge.load(f"{server.urls[protocol]}{path}3").detect(PNG)


@pytest.mark.parametrize("service", SERVICES)
def test_service_allows_client_timeout_and_does_not_batch(server, service):
    server.deployment, server.rest_duration = Deployment(service), 500
    assert tfedge.load(server.urls["http"], timeout=600, retries=0).detect(PNG).score == 0.25
    assert not server.deployment.is_batching  # It fails `pixels` requests of different sizes.


@parametrize_protocols
def test_transient_failures_are_retried_up_to_the_limit(server, protocol, monkeypatch):
    monkeypatch.setattr("tfedge.serving.client.remote.INITIAL_BACKOFF_SECONDS", 0.01)
    client = tfedge.load(server.urls[protocol], retries=2)
    server.failures = [503, 503]
    assert client.detect(PNG).score == 0.25
    server.failures = [503] * 5
    with pytest.raises(tfedge.ServerError, match=r"injected failure \(attempts: 3\)"):
        client.detect(PNG)
    assert len(server.failures) == 2


@parametrize_protocols
def test_permanent_failures_are_not_retried(server, protocol):
    server.failures = [500]
    with pytest.raises(tfedge.ServerError, match="injected failure"):
        tfedge.load(server.urls[protocol]).detect(PNG)
    path = {"http": "/v1/models/other", "grpc": "/other/3"}[protocol]
    with pytest.raises(tfedge.ServerError, match="Servable not found: other"):
        tfedge.load(server.urls[protocol] + path).detect(PNG)
    assert server.request_sizes == [1, 1]


@parametrize_protocols
def test_slow_server_times_out(server, protocol):
    server.failures = [3.0]
    with pytest.raises(tfedge.ServerError, match=r"no response within 0\.3 s"):
        tfedge.load(server.urls[protocol], timeout=0.3, retries=0).detect(PNG)


@parametrize_protocols
def test_unreachable_server_prints_a_one_line_error(cli, protocol):
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        url = f"{protocol}://127.0.0.1:{reserved_socket.getsockname()[1]}"
        status, output, errors = cli("detect", "--example", "--server", url)
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert url in errors and "attempts: 3" in errors


@parametrize_protocols
def test_requests_are_concurrent(server, protocol):
    server.barrier = threading.Barrier(3)  # No request completes until three have arrived.
    results = tfedge.load(server.urls[protocol], concurrency=3, retries=0).detect_many([PNG] * 3)
    assert [result.width for result in results] == [32] * 3


@pytest.mark.parametrize("url", ["http://", "http://127.0.0.1:port", "http://me:secret@127.0.0.1"])
def test_invalid_url_is_rejected_without_printing_its_password(url):
    with pytest.raises(tfedge.ServerError) as error:
        tfedge.load(url)
    assert "secret" not in str(error.value)


def test_export_of_version_1_has_only_seam_regions(server):
    result = tfedge.load(server.urls["http"]).detect(PNG, threshold=0.1)
    assert [(region.evidence, region.copy_of) for region in result.regions] == [("seam", None)]
    assert (result.generated, result.generated_score, result.redactions) == (None, None, ())


@parametrize_protocols
def test_request_that_an_earlier_export_rejects_is_bisected(server, protocol):
    batcher = tfedge.load(server.urls[protocol])._batcher
    batch = [(content, Future()) for content in (PNG, INVALID_MARKER, PNG, PNG)]
    batcher._resolve_batch(batch)
    errors = [future.exception() and str(future.exception()) for _, future in batch]
    assert errors == [None, "the server rejected the image: Invalid PNG data, size 1", None, None]
    assert server.request_sizes == [4, 2, 1, 1, 2]


def test_remote_result_has_the_provenance_fields_of_a_local_one(server, detector):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.GPSInfo).update({1: "N", 2: (10, 30, 0), 3: "W", 4: (20, 15, 0)})
    file = encode_test_image(create_test_image(), "JPEG", quality=40, exif=exif)
    client, options = tfedge.load(server.urls["http"]), tfedge.ProvenanceOptions(gps=True)
    [actual], expected = client.detect_many([file], provenance=options), detector.detect(file)
    assert (actual.gps, actual.jpeg_quality) == ((10.5, -20.25), 40)
    assert client.detect(file).gps is expected.gps is None
    for name in ("inconclusive", "jpeg_quality", "metadata_flags", "content_credentials"):
        assert getattr(actual, name) == getattr(expected, name)
    assert actual.inconclusive


def test_unknown_evidence_type_asks_for_an_upgrade():
    with pytest.raises(tfedge.ModelError, match="evidence type 99: upgrade tfedge"):
        parse_outputs(create_fake_outputs(0.5) | {"detection_evidence": [99]})


def test_probe_fingerprint_equals_that_of_release_0_5(server):
    """Results files store it, so a different hash would repeat their jobs."""
    server.session.versions_with_id = set()
    assert tfedge.load(server.urls["http"]).track_model_id() == "probe-92740a23f76d42ad"


@pytest.mark.parametrize("versions_with_id", [{"old", "new"}, set()], ids=["format 4", "format 3"])
def test_model_id_depends_on_weights_and_not_on_url(run_job, server, versions_with_id):
    server.session.versions_with_id = versions_with_id
    assert [run_job(url) for url in server.urls.values()] == [3, 0]
    server.session.version = "new"
    assert [run_job(url) for url in server.urls.values()] == [3, 0]
    assert not any(b"private" in image for image in server.received_images)


@parametrize_protocols
@pytest.mark.parametrize("versions_with_id", [{"old", "new"}, {"old"}, {"new"}, set()])
def test_version_change_during_a_job_labels_each_row(run_job, server, protocol, versions_with_id):
    server.session.versions_with_id, server.session.next_version = versions_with_id, "new"
    assert run_job(server.urls[protocol]) == 3
    rows = map(json.loads, Path("results.jsonl").read_text().splitlines())
    scores, model_ids = zip(*sorted((row["score"], row["model_id"]) for row in rows), strict=True)
    assert scores == (0.25, 0.75, 0.75)
    assert model_ids[0] != model_ids[1] == model_ids[2]
    assert run_job(server.urls[protocol]) == 1
