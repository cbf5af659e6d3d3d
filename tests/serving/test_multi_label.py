"""No way of predicting hides a label that applies."""

import csv

import pyarrow.parquet as pq
import pytest
import torch
from helpers import tiny_model

import vitkit

APPLYING = [(f"={i}", True) for i in range(7)]


def pairs(predictions):
    return [(each["label"], each["applies"]) for each in predictions]


@pytest.fixture
def file(photos):
    return photos / "red/0.png"


def test_in_python(tagger, file):
    classifier = vitkit.Classifier(tagger)
    assert pairs(classifier.predict(file, top_k=1)[0]) == pairs(classifier.predict(file)[0]) == APPLYING
    assert pairs(classifier.predict(file, top_k=8)[0]) == [*APPLYING, ("=7", False)]


def test_in_json_and_csv_and_while_sorting(cli, tagger, file, tmp_path):
    (record,) = cli("predict", tagger, file, "--top-k", 2, "--sort-into", tmp_path / "sorted")
    assert pairs(record["predictions"]) == APPLYING and len(record["sorted_to"]) == 7
    cli("predict", tagger, file, "--top-k", 8, "--csv", tmp_path / "answers.csv")
    rows = csv.DictReader((tmp_path / "answers.csv").read_text("utf-8-sig").splitlines())
    assert pairs(rows) == [(f"'={i}", str(i < 7)) for i in range(8)]


def test_in_lines(cli, tagger, file, tmp_path):
    assert cli("predict", tagger, file, "--top-k", 8, text=True).endswith("=5 0.818; =6 0.622 | not: =7 0.378\n")
    model = tiny_model(problem_type="multi_label_classification")
    torch.nn.init.constant_(model.classifier.bias, -99)
    model.save_pretrained(tmp_path)
    assert ": no label | not: LABEL_" in cli("predict", tmp_path, file, text=True)


def test_in_a_job(tagger, file, tmp_path):
    (answer,) = vitkit.predict(tagger, file, top_k=8, output=tmp_path / "job")
    (row,) = pq.read_table(tmp_path / "job").to_pylist()
    assert pairs(row["predictions"]) == pairs(answer["predictions"]) == [*APPLYING, ("=7", False)]
    assert row["applies"] is True
