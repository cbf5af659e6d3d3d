import pytest
import torch
import torch.nn.functional as F
from helpers import tiny_model
from transformers import AutoModel

from vitkit.network import merge_tokens


@pytest.mark.parametrize(("length", "prefix", "count"), [(17, 1, 5), (12, 2, 3), (8, 1, 99), (9, 0, 2)])
def test_matches_the_description_done_by_loops(length, prefix, count):
    torch.manual_seed(0)
    x, keys, sizes = torch.randn(2, length, 6), torch.randn(2, 3, length, 4), torch.randint(1, 5, (2, length)).float()
    merged, new_sizes, moves = merge_tokens(x, keys, sizes, count=count, prefix=prefix)
    for b in range(2):
        key, takers = keys[b].mean(0), range(prefix + 1, length, 2)
        best = [max((F.cosine_similarity(key[i], key[j], 0), j, i) for j in takers) for i in range(prefix, length, 2)]
        groups = {i: [i] for i in range(length)}
        for _, taker, giver in sorted(best, reverse=True)[: min(count, len(takers))]:
            groups[taker] += groups.pop(giver)
        assert len(groups) == merged.shape[1] and moves[b, :prefix].tolist() == list(range(prefix))
        for members in groups.values():
            (place,) = set(moves[b, members].tolist())
            assert new_sizes[b, place] == sizes[b, members].sum()
            torch.testing.assert_close(merged[b, place], sizes[b, members] @ x[b, members] / new_sizes[b, place])


@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_merging_identical_tokens_changes_nothing(pooling):
    """This holds only if attention and pooling weigh a token by its size."""
    model, flat = tiny_model(pooling=pooling), torch.randn(2, 3, 1, 1).expand(-1, -1, 16, 16)
    model.vit.encoder.embeddings.positions.data.zero_()
    exact = model(flat).logits
    model.config.token_merging = 6
    torch.testing.assert_close(model(flat).logits, exact)


def test_schedule_travels_with_the_model(tmp_path):
    tiny_model(token_merging=[5, 2]).save_pretrained(tmp_path)
    output = AutoModel.from_pretrained(tmp_path)(torch.randn(1, 3, 16, 16), output_hidden_states=True)
    assert [state.shape[1] for state in output.hidden_states] == [17, 12, 10]
