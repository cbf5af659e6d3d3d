"""Folders and manifests."""

import csv
import io
import json
import tempfile
import unicodedata
from collections import Counter
from pathlib import Path

import pytest
from helpers import counts, put
from hypothesis import given
from hypothesis import strategies as st

from vitkit.data.options import ReadOptions
from vitkit.data.sources import load_data
from vitkit.heads.tasks import MULTI_LABEL, SINGLE_LABEL


def manifest(root, text, name="list.csv", encoding="utf-8"):
    (put(root, "img/a.png", "img/b.png", "img/c.png") / name).write_bytes(text.encode(encoding))
    return root / name


AWKWARD = ["train", "test tube", "NA", "None", "007", "1.0", "café", "a, b", 'say "hi"', "label", "true", "10", "2"]
LABELS = st.lists(st.sampled_from(AWKWARD), min_size=2, max_size=6)
CASES = st.sampled_from([str.lower, str.upper, str.title])


@given(
    LABELS.filter(lambda names: len(set(names)) > 1),
    LABELS,
    st.sampled_from(["val", "valid", "validation", "dev"]),
    CASES,
    st.booleans(),
    st.booleans(),
)
def test_any_split_folders(train, held, name, case, nested, decomposed):
    form, inner = "NFD" if decomposed else "NFC", "2024/test/" * nested
    with tempfile.TemporaryDirectory(prefix="test-train") as scratch:
        root = put(
            Path(scratch), *(f"{case('train')}/{label}/{inner}{i}.{case('jpg')}" for i, label in enumerate(train))
        )
        put(root, *(f"{case(name)}/{unicodedata.normalize(form, label)}/test_{i}" for i, label in enumerate(held)))
        put(root, ".cache/x.png", "__MACOSX/a/x.png", f"{case('train')}/{train[0]}/._0.png")
        (root / "notes.txt").write_text("hello")
        assert counts(root) == {"train": Counter(train), "validation": Counter(held)}


@given(
    LABELS,
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["file_name", "Image Path", "filename", "image", "path", "img", "whatever"]),
    st.sampled_from(["label", "class", "Category", "class_name", "target"]),
    st.permutations(range(3)),
    CASES,
    st.sets(st.sampled_from(["title", "blank", "spaces", "backslash", "quoted"])),
)
def test_any_manifest(labels, delimiter, encoding, newline, image, label, order, case, quirks):
    files, pad = [f"img/{i}.png" for i in range(len(labels))], " " * ("spaces" in quirks)
    rows = [[case(image), case(label), "notes"]]
    rows += [
        [file.replace("/", "\\") if "backslash" in quirks else file, name, "x"]
        for file, name in zip(files, labels, strict=True)
    ]
    rows = [[pad + row[i] + pad for i in order] for row in rows]
    rows = [["Pet survey, 2024; all", "", ""], []] * ("title" in quirks) + rows
    rows[-1:-1] = [[], ["", "", ""]] * ("blank" in quirks)
    quoting = csv.QUOTE_ALL if "quoted" in quirks else csv.QUOTE_MINIMAL
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator=newline, quoting=quoting).writerows(rows)
    with tempfile.TemporaryDirectory() as scratch:
        root = put(Path(scratch), *files)
        (root / "list.csv").write_bytes(text.getvalue().encode(encoding))
        split = load_data(root / "list.csv").splits["train"]
        assert list(zip(split, split.labels, strict=True)) == [
            (str(root / f), (n,)) for f, n in zip(files, labels, strict=True)
        ]


def test_classes_are_in_natural_order_and_may_be_called_train(tmp_path):
    put(tmp_path, "train/0.png", "10/0.png", "2/0.png", "Zebra/0.png", "apple/2024/0.png")
    put(tmp_path, "my-model/chart.png", "my-model/config.json", "my-model/model.safetensors")
    (tmp_path / "apple/loop").symlink_to(tmp_path)
    assert load_data(tmp_path).classes == ["2", "10", "apple", "train", "Zebra"]


@pytest.mark.parametrize(
    ("files", "says"),
    [
        (["cat/0.png", "dog/0.png", "stray.png"], "no label for .*stray.png"),
        (["train/cat/0.png", "train/dog/0.png", "extra/cat/0.png"], "extra cannot"),
        ([".hidden/0.png"], "no images"),
    ],
)
def test_folder_faults(tmp_path, files, says):
    with pytest.raises(ValueError, match=says):
        load_data(put(tmp_path, *files))


def test_unlabelled_test_folder_is_reported(tmp_path):
    data = load_data(put(tmp_path, "train/cat/0.png", "train/dog/0.png", "test/0.png"))
    assert list(data.splits) == ["train"] and list(data.ignored) == [str(tmp_path / "test/0.png")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.csv", "img/a.png,cat\nimg/b.png,cat\nimg/c.png,1\n"),
        ("list.csv", "file,label\nimg/a.png,cat\xa0\nimg/b.png,cat\nimg/c.png,1\n"),
        ("list.csv", "sep=;\nid;breed\na;cat\nb;cat\nc;1\n"),
        ("list.csv", ",file,kind\n0,A.PNG,cat\n1,./img/b.png,cat\n2,c.png,1\n"),
        ("labels.tsv", "image\tlabel\nimg/a.png\tcat\nimage\tlabel\nimg/b.png\tcat\nimg/c.png\t1"),
        (
            "metadata.jsonl",
            '{"file":"img/a.png","label":"cat"}\n\n{"label":"cat","file":"img/b.png"}\n{"file":"img/c.png","label":1}',
        ),
        (
            "list.json",
            json.dumps(
                [{"file": f"img/{f}.png", "y": y} for f, y in zip("abc", ["cat", "cat", 1], strict=True)], indent=1
            ),
        ),
    ],
)
def test_other_manifest_forms(tmp_path, name, text):
    assert counts(manifest(tmp_path, text, name)) == {"train": {"1": 1, "cat": 2}}
    if not name.endswith(".json"):
        assert counts(tmp_path) == {"train": {"1": 1, "cat": 2}}


def encoded_manifest(root, label, encoding, rows=2):
    lines = "".join(f"img/a.png,dog,{i}\n" for i in range(rows))
    return manifest(root, f"file,label,id\n{lines}img/b.png,{label},0\n", encoding=encoding)


@pytest.mark.parametrize(("encoding", "label"), [("utf-8", "猫"), ("utf-8", "a+b-c"), ("utf-16-le", "кошка")])
def test_unicode_needs_no_flag(tmp_path, encoding, label):
    assert counts(encoded_manifest(tmp_path, label, encoding)) == {"train": {"dog": 2, label: 1}}


def test_an_accent_far_down_a_long_table(tmp_path):
    path = manifest(tmp_path, "file,label,note\n" + f"img/a.png,dog,{'x' * 1000}\n" * 300 + "img/b.png,café,x\n")
    assert counts(path) == {"train": {"café": 1, "dog": 300}}


@pytest.mark.parametrize(
    ("encoding", "label"),
    [("cp1251", "кошка"), ("shift_jis", "猫"), ("big5", "貓咪照片"), ("cp1252", "café"), ("cp1250", "kočka")],
)
def test_names_in_a_guessed_encoding_are_never_trained_on(tmp_path, encoding, label):
    path = encoded_manifest(tmp_path, label, encoding)
    with pytest.raises(ValueError, match=r"list\.csv is not UTF-8.* gives the labels '.*pass --encoding"):
        load_data(path)
    assert counts(path, encoding=encoding) == {"train": {"dog": 2, label: 1}}


def test_a_guess_serves_where_no_class_rests_on_it(tmp_path, caplog):
    path = encoded_manifest(tmp_path, "café", "cp1252")
    assert load_data(path, classes=["café", "dog"]).classes == ["café", "dog"]
    assert load_data(path, shows_guesses=True).classes == ["café", "dog"] and "pass --encoding" in caplog.text
    notes = manifest(tmp_path, "file,label,note\nimg/a.png,cat,très bien\n", encoding="cp1252")
    assert counts(notes) == {"train": {"cat": 1}}


def test_a_garbled_file_name_points_to_the_encoding(tmp_path):
    path = manifest(put(tmp_path, "猫.png"), "file,label\n猫.png,cat\n", encoding="shift_jis")
    with pytest.raises(ValueError, match=r"no file .* pass --encoding"):
        load_data(path)


@pytest.mark.parametrize("suffix", [".png", ""])
@pytest.mark.parametrize(
    "notes",
    [
        ("ok", '"blurred', "ok"),
        ("ok", '"blurred', 'about 5"'),
        ("ok", '"blurred', '"quoted" too'),
        ("ok", '"blurred', '"fine"'),
    ],
)
def test_a_stray_quote_swallows_no_rows(tmp_path, notes, suffix):
    rows = "".join(f"{stem}{suffix},cat,{note}\n" for stem, note in zip("abc", notes, strict=True))
    with pytest.raises(ValueError, match="line 3 opens a quote"):
        load_data(manifest(tmp_path, f"file,label,note\n{rows}"))


@pytest.mark.parametrize("suffix", [".png", ""])
@pytest.mark.parametrize(
    "note", ['"one\ntwo" ', '"like\nb.png, c.png, or so"', '"a ""big""\r\n\r\nred, old, wet"', '5" x']
)
def test_true_notes_may_run_over_lines(tmp_path, note, suffix):
    path = manifest(tmp_path, f"file,label,note\na{suffix},cat,{note}\nb{suffix},dog,{note}")
    assert counts(path) == {"train": {"cat": 1, "dog": 1}}


@pytest.mark.parametrize(
    "text",
    [
        "file,width,height,y,part\na.png,9,8,7,cat\nb.png,6,5,4,dog",
        "file,x,y,w,h,part\na.png,1,9,8,7,cat\nb.png,2,6,5,4,dog",
        "file,width,height,y\na.png,9,8,cat\nb.png,6,5,dog",
        "file,type,disease\na.png,leaf,cat\nb.png,stem,dog",
        "file,type,notes,date\na.png,cat,old,2024\nb.png,dog,new,2025",
        "train,a.png,cat\n\uff54rain,b.png,dog",
        "file,cat,dog\na.png,1,\nb.png,,1",
    ],
)
def test_the_label_column_among_others(tmp_path, text):
    assert counts(manifest(tmp_path, text)) == {"train": {"cat": 1, "dog": 1}}


@pytest.mark.parametrize(
    ("column", "cell"),
    [("label", "a;b"), ("label", "a|b"), ("labels", '"a, b"'), ("tags", "a b"), ("label", "\"['a', 'b']\"")],
)
def test_multi_label_cells(tmp_path, column, cell):
    path = manifest(tmp_path, f"file,{column},Split\nimg/a.png,{cell},Train\nimg/b.png,a,train\nimg/c.png,b,val\n")
    assert counts(path) == {"train": {"a": 2, "b": 1}, "validation": {"b": 1}} and load_data(path).task is MULTI_LABEL
    assert load_data(path, ReadOptions(label_separator="none")).task is SINGLE_LABEL


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("file,label\nimg/a.png,x\n\nimg/b.png,\n", "line 4 has no label"),
        ("file,label\nimg/a.png,x\nimg/gone.png,y\n", "line 3: there is no file img/gone.png"),
        ("file,label\nimg/a.png,x, y\n", "line 2 has more cells"),
        ('file,label\nimg/a.png,"x\nimg/b.png,y\n', "line 2 .* close its quotes"),
        ("file,label,class\nimg/a.png,x,y\n", "label, class; pass --label-column"),
        ("left,right,label\nimg/a.png,img/b.png,y\n", "pass --image-column"),
        ("file,label,split\nimg/a.png,x,holdout\n", "line 2 has 'holdout'"),
        ("file,label\n", "lists no images"),
        ('file,label,note\nimg/a.png,x,ok\nimg/b.png,y,"open', "line 3 opens a quote"),
        ("file,type,animal\nimg/a.png,x,y\n", "type, animal; pass --label-column"),
        ("file,species,disease\nimg/a.png,x,y\n", "species, disease; pass --label-column"),
        ("file,tags\na,sunny wood\nb,misty wood\nc,sunny wood river", "--label-separator ' ' to split"),
    ],
)
def test_manifest_faults(tmp_path, text, says):
    with pytest.raises((ValueError, OSError), match=says):
        load_data(manifest(tmp_path, text))


def test_flags_settle_ambiguous_columns(tmp_path):
    path = manifest(tmp_path, "left,right,label,class,set\nimg/a.png,img/b.png,x,y,3\n")
    split = load_data(path, ReadOptions(image_column="RIGHT", label_column="class", split_column="none")).splits[
        "train"
    ]
    assert (list(split), split.labels) == ([str(tmp_path / "img/b.png")], [("y",)])
