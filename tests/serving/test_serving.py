"""The API, and the command that starts it."""

import base64
import json
import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import forking
import httpx
import pytest
import torch
from helpers import AWKWARD_NAMES, free_port, tiny_model
from huggingface_hub import InferenceClient
from huggingface_hub.errors import BadRequestError

from vitkit import Classifier
from vitkit.serving.server import serving

ROOT = Path(__file__).parents[2]
CLIENT = httpx.Client(timeout=60, trust_env=False)


def ask(url, *files):
    """Each reply as a line of `predict --json`."""
    replies = [CLIENT.post(f"{url}predict", content=file.read_bytes()).json() for file in files]
    return [reply if "error" in reply else {"predictions": reply, "status": reply[0]["status"]} for reply in replies]


def assert_same(served, predicted):
    for ours, theirs in zip(served, predicted, strict=True):
        assert (ours.get("status"), ours.get("error")) == (theirs.get("status"), theirs.get("error"))
        scores = [{each["label"]: each["score"] for each in r.get("predictions", ())} for r in (ours, theirs)]
        assert list(scores[0]) == list(scores[1]) and scores[0] == pytest.approx(scores[1], abs=1e-5)


def predicted(cli, desk):
    cli("predict", desk / "<b>model", desk / "files", "--abstain", fails=True)
    return [json.loads(line) for line in cli.out.splitlines()]


def test_eight_clients_get_predicts_answers(cli, desk, url):
    expected = predicted(cli, desk) * 4
    with ThreadPoolExecutor(8) as clients:
        answers = clients.map(lambda record: ask(url, Path(record["path"]))[0], expected)
        assert_same(list(answers), expected)


def test_the_documented_call(forked, desk, tmp_path):
    (script,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.S)
    shutil.copy(desk / "photos" / AWKWARD_NAMES[2] / "0.png", tmp_path / "image.jpg")
    server = forking.Program(["-m", "vitkit", "serve", "<b>model", "--port", free_port()], desk, forked.hub.env)
    try:
        while not (url := re.search(r"http://127\.0\.0\.1:\d+/", server.printed())):
            assert server.process.is_alive()
            time.sleep(0.05)
        script = script.replace("http://127.0.0.1:7860/", url[0])
        answer = json.loads(subprocess.check_output(["bash", "-ec", script], cwd=tmp_path))
    finally:
        server.process.terminate()
        server.finish()
    assert answer[0]["label"] == AWKWARD_NAMES[2]


def test_the_hubs_client(desk, url):
    client, file = InferenceClient(f"{url}predict", token="none"), desk / "files/turned.jpg"
    classifier = Classifier(desk / "<b>model")
    (expected,) = classifier.predict(file, abstain=True)
    for image in file, str(file), file.read_bytes():
        answer = client.image_classification(image)
        assert_same([{"predictions": answer, "status": answer[0].status}], [expected])
    assert [each.label for each in client.image_classification(file, top_k=1)] == [answer[0].label]

    (batch,) = classifier.batches([file])
    logits = torch.from_numpy(batch.outputs.logits[0]).sort(descending=True).values
    for name, scores in {"none": logits, "sigmoid": logits.sigmoid(), "softmax": logits.softmax(0)}.items():
        answer = client.image_classification(file, function_to_apply=name, top_k=2)
        assert [each.score for each in answer] == pytest.approx(scores[:2].tolist(), abs=1e-4)
    with pytest.raises(BadRequestError, match="truncated or damaged"):
        client.image_classification(desk / "files/broken.jpg")


@pytest.mark.parametrize("kind", ["image/png", "application/x-www-form-urlencoded", "application/json", "text/plain"])
def test_the_content_type_does_not_matter(desk, url, kind):
    image = (desk / "files/turned.jpg").read_bytes()
    expected = CLIENT.post(f"{url}predict", content=image).json()
    as_json = json.dumps({"inputs": "data:image/jpeg;base64," + base64.encodebytes(image).decode()})
    for body in image, iter([image[:99], image[99:]]), as_json:
        assert CLIENT.post(f"{url}predict", content=body, headers={"Content-Type": kind}).json() == expected


@pytest.mark.parametrize(
    ("request_", "said"),
    [
        ({}, "the file is empty"),
        ({"content": b"notes"}, "not an image"),
        ({"content": b"{"}, "Invalid JSON"),
        ({"json": {"image": "AAAA"}}, "inputs: Field required"),
        ({"json": {"inputs": "AAAA", "parameters": {"top_k": 0}}}, "parameters.top_k"),
        ({"json": {"inputs": "AAAA", "parameters": {"topk": 1}}}, "parameters.topk"),
        ({"params": {"top_k": "many"}}, "top_k"),
        ({"files": {"file": b"image"}}, "--data-binary"),
    ],
)
def test_a_wrong_request_is_told_why(url, request_, said):
    reply = CLIENT.post(f"{url}predict", **request_)
    assert reply.status_code == 400 and said in reply.json()["error"]


def test_it_fetches_no_url_and_opens_no_path(desk, url):
    for place in f"{url}health", desk / "files/turned.jpg":
        assert "fetches no URL" in CLIENT.post(f"{url}predict", json={"inputs": str(place)}).json()["error"]
    assert CLIENT.get(f"{url}config.json").status_code == 404


def test_other_sites_cannot_use_it(desk, url):
    def status(**headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return CLIENT.post(f"{url}predict", content=image, headers=headers).status_code

    image = (desk / "files/turned.jpg").read_bytes()
    assert status(origin=url.rstrip("/")) == status(host="localhost:1", origin="http://localhost:1") == 200
    assert status(origin="https://proxy.example", sec_fetch_site="same-origin") == 200
    assert status(origin="https://other.example") == status(origin="null") == status(origin="http://127.0.0.1:1") == 403
    assert status(host="other.example", origin="http://other.example", sec_fetch_site="same-origin") == 403
    for path in "", "docs", "openapi.json", "health":
        assert CLIENT.get(f"{url}{path}", headers={"host": "127.0.0.1.other.example"}).status_code == 403


def test_every_label_that_applies_is_given(desk, tagger_url):
    answer = CLIENT.post(f"{tagger_url}predict?top_k=1", content=(desk / "files/turned.jpg").read_bytes()).json()
    assert [(each["label"], each["applies"]) for each in answer] == [(f"={i}", True) for i in range(7)]
    assert "status" not in answer[0]


def test_the_description_of_the_api(url):
    schema = CLIENT.get(f"{url}openapi.json").json()
    assert schema["paths"].keys() == {"/predict", "/health"}
    assert set(re.findall(r"#/components/schemas/(\w+)", str(schema))) == schema["components"]["schemas"].keys()
    assert CLIENT.get(f"{url}health").json() == {"status": "ok", "waiting": 0}


def test_a_broken_model_gives_no_answer(desk, tmp_path):
    model = tiny_model()
    torch.nn.init.constant_(model.vit.norm.weight, 3e38)
    model.save_pretrained(tmp_path)
    with serving(tmp_path, "127.0.0.1", free_port()) as url:
        reply = CLIENT.post(f"{url}predict", content=(desk / "files/turned.jpg").read_bytes())
    assert reply.status_code == 500 and "not finite" in reply.json()["error"]


def test_a_port_in_use_is_one_line(cli, desk, url):
    assert "choose another --port" in cli("serve", desk / "<b>model", "--port", httpx.URL(url).port, fails=True)
