"""Another image size, for a table of positions with outliers."""

import pytest
import torch
import torch.nn.functional as F
from helpers import tiny_model

import vitkit
from vitkit import ViTForImageClassification, ViTModel
from vitkit.formats.opening import open_model
from vitkit.positions import outlying_positions, refit_positions

ODD = [(2, 0), (2, 7), (3, 7), (5, 4)]


def smooth_table(side=8, width=32):
    generator = torch.Generator().manual_seed(0)
    rows, columns = torch.randn(2, side, width, generator=generator).cumsum(1)
    return rows[:, None] + columns + 0.1 * torch.randn(side, side, width, generator=generator)


def odd_table():
    table = smooth_table()
    for channel, place in enumerate(ODD):
        table[place][channel] += 40 - channel
    return table


def refitted(table, grid):
    return refit_positions(table.flatten(0, 1)[None], table.shape[:2], grid, False)[0].unflatten(0, grid)


def bicubic(table, grid):
    return F.interpolate(table.permute(2, 0, 1)[None], grid, mode="bicubic")[0].permute(1, 2, 0)


def test_an_ordinary_table_is_interpolated():
    exactly_additive = torch.randn(8, 1, 32) + torch.randn(8, 32)
    for table in smooth_table(), torch.randn(8, 8, 32), exactly_additive, torch.zeros(8, 8, 32):
        torch.testing.assert_close(refitted(table, (5, 11)), bicubic(table, (5, 11)))


@pytest.mark.parametrize("grid", [(5, 5), (6, 12), (13, 13)])
def test_each_outlier_is_carried_over_once_and_on_its_border(grid):
    table = odd_table()
    new = refitted(table, grid)
    assert sorted(outlying_positions(table)) == ODD
    is_odd = torch.zeros(grid, dtype=torch.bool)
    for row, column in ODD:
        ((new_row, new_column),) = (new == table[row, column]).all(-1).nonzero().tolist()
        assert (new_column == 0, new_column == grid[1] - 1) == (column == 0, column == 7)
        assert abs((new_row + 0.5) / grid[0] - (row + 0.5) / 8) < 0.25
        is_odd[new_row, new_column] = True
    assert torch.equal(new[[0, -1]][:, [0, -1]], table[[0, -1]][:, [0, -1]])
    assert new[~is_odd].abs().max() < 1.2 * smooth_table().abs().max()  # Nothing of them is smeared.


@pytest.mark.parametrize("grid", [(1, 1), (2, 3)])
def test_a_grid_may_be_too_small_for_them(grid):
    assert refitted(odd_table(), grid).shape == (*grid, 32)


def test_only_a_size_that_is_asked_for_is_refitted(photos, tmp_path):
    model, table = tiny_model(image_size=32), odd_table()
    model.vit.encoder.embeddings.positions.data[0, 1:] = table.flatten(0, 1)
    model.image_processor = model.image_processor.fitted(20)
    model.save_pretrained(base := tmp_path / "base")

    def table_of(model):
        return model.vit.encoder.embeddings.positions[0, 1:].unflatten(0, (5, 5))

    trained = vitkit.train(photos, tmp_path / "small", model=base, image_size=20).output
    for asked in ViTForImageClassification.from_pretrained(base, image_size=20), open_model(trained):
        torch.testing.assert_close(table_of(asked), refitted(table, (5, 5)))
    stored, x = open_model(base), torch.randn(1, 3, 20, 20)
    torch.testing.assert_close(table_of(stored), bicubic(table, (5, 5)))
    torch.testing.assert_close(model(x, interpolate_pos_encoding=True).logits, stored(x).logits)


@pytest.mark.pretrained
def test_the_outliers_of_real_backbones():
    def outliers(name):
        embeddings = ViTModel.from_pretrained(name).encoder.embeddings
        return sorted(
            outlying_positions(embeddings.positions[0, embeddings.tokens.shape[1] :].unflatten(0, embeddings.grid))
        )

    assert outliers("google/siglip2-base-patch16-224") == [(2, 0), (2, 13), (3, 13), (10, 13), (11, 13)]
    assert outliers("facebook/dinov2-small") == []
