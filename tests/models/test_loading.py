"""Loading tokenizers."""

from rlhf.models.loading import load_tokenizer, shared_tokenizer
from tests import tiny


def test_a_shared_tokenizer_is_apart_from_changed_ones_and_follows_its_files(tmp_path):
    name = tiny.save_model(tmp_path)
    shared, changed = shared_tokenizer(name), load_tokenizer(name)
    changed.add_tokens(["<new>"])
    assert shared_tokenizer(name) is shared and len(shared) == tiny.VOCABULARY
    changed.save_pretrained(name)
    assert len(shared_tokenizer(name)) == tiny.VOCABULARY + 1
