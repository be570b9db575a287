from support.checkpoints import copy_checkpoint, rewrite_tensors
from treadle.cache.layout import Layout, PagedRows
from treadle.models.checkpoint.identity import identity

LAYOUT = Layout([PagedRows((2, 2, 8), "float32")])


def test_changed_weights_have_another_identity(tmp_path):
    folder = copy_checkpoint("qwen3", tmp_path / "model")
    before = identity([folder], LAYOUT)
    assert identity([folder], LAYOUT) == before
    rewrite_tensors(folder, lambda tensors: {name: -each for name, each in tensors.items()})
    assert identity([folder], LAYOUT) != before
