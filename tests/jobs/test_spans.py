"""What the workers of a cluster are given, and how much they read."""

import io
import itertools
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from vitkit.data.inputs.sources import Inputs
from vitkit.data.options import InputOptions
from vitkit.jobs.listing import Listing, RowReader
from vitkit.jobs.pool import Pool, memory_for, pool_for
from vitkit.jobs.ranges import pieces
from vitkit.jobs.spans import span_size, spans_of


def listed(data, folder):
    listing = Listing(folder / "inputs", folder / "images")
    listing.write(Inputs(data, InputOptions()).entries(), iter)
    return listing


@pytest.mark.parametrize("group", [30, 100, 3000])
def test_64_workers_read_a_parquet_file_about_once(tmp_path, monkeypatch, group):
    images, read = [np.random.default_rng(i).bytes(15_000) for i in range(3000)], []
    pq.write_table(pa.table({"image": images}), file := tmp_path / "all.parquet", row_group_size=group)

    class Counted(io.FileIO):
        def read(self, size=-1):
            read.append(len(content := super().read(size)))
            return content

    monkeypatch.setattr(pa, "OSFile", Counted)
    listing, gaps = listed(file, tmp_path), [(0, 1234), (1240, 3000)]
    spans = spans_of(listing, gaps, span_size(gaps, Pool(64, 1, 0, 0)), is_shared=True)
    workers = itertools.cycle([RowReader() for _ in range(64)])
    found = [(position, each.image) for span in spans for position, each in next(workers).inputs(span.entries)]
    assert found == [(position, images[position]) for gap in gaps for position in range(*gap)]
    assert 1 <= sum(read) / file.stat().st_size <= 1.2


def test_files_that_workers_cannot_see_go_with_their_span(photos, tmp_path):
    folder = shutil.copytree(photos / "red", tmp_path / "red")
    listing = listed(folder, tmp_path)
    sent, named = (pickle.dumps(list(spans_of(listing, [(0, 14)], 8, shared))) for shared in (False, True))
    assert [span[:2] for span in pickle.loads(sent)] == [(0, 8), (8, 14)]
    assert all(file.read_bytes() in sent and file.read_bytes() not in named for file in folder.iterdir())


def test_rounds_cover_the_gaps():
    assert list(pieces([(0, 3), (5, 12)], 4)) == [[(0, 3), (5, 6)], [(6, 10)], [(10, 12)]]


def test_a_worker_for_each_gpu_or_core_as_far_as_the_memory_goes():
    nodes = [{"CPU": 4}, {"CPU": 16, "GPU": 2}, {"CPU": 24, "GPU": 4}]
    nodes = [node | {"memory": 48} for node in nodes]
    assert pool_for(nodes, None, 2) == (6, 6, 1, 2)
    assert pool_for(nodes, "cpu", 2) == (44, 1, 0, 2)
    assert pool_for(nodes[1:], "cpu", 6) == (16, 2, 0, 6)
    assert pool_for(nodes[:1], "cuda", 2) == (0, 3, 1, 2)  # Ray is asked for one.
    with pytest.raises(MemoryError, match=r"needs 1\.8 GB"):
        pool_for(nodes, "cpu", memory_for(372_000_000))
