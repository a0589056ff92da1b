import numpy as np
import pytest
import torch
import transformers

from modelgym_cli import OnnxExporter
from tests.support import checkpoints
from tests.support.graphs import i64, run_exact


def test_a_sentence_encoder_gives_its_pooled_normalized_vector():
    folder = checkpoints.save("st", model_class="BertForMaskedLM")
    checkpoints.add_pooling(folder, "pooling_mode_mean_tokens")
    result = OnnxExporter.from_huggingface(folder)
    assert result.new_weights == ()
    ids = i64([[2, 5, 6, 3], [2, 7, 0, 0]])
    mask = i64([[1, 1, 1, 1], [1, 1, 0, 0]])
    actual = run_exact(result, input_ids=ids, attention_mask=mask, token_type_ids=0 * ids)["sentence_embedding"]
    mean = transformers.AutoModel.from_pretrained(folder)(torch.tensor(ids[1:, :2]))[0][0].mean(0).detach()
    np.testing.assert_allclose(actual[1], mean / mean.norm(), atol=1e-5)


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "all-mpnet-base-v2"])
def test_embeddings_match_sentence_transformers(name, record_property):
    peer = pytest.importorskip("sentence_transformers").SentenceTransformer(
        f"sentence-transformers/{name}", device="cpu"
    )
    texts = ["Short.", "A much longer sentence, which leaves the first one mostly padding in this batch."]
    model = OnnxExporter.from_huggingface(f"sentence-transformers/{name}")
    ours = run_exact(model, **peer.tokenizer(texts, padding=True, return_tensors="np"))["sentence_embedding"]
    cosine = (ours * peer.encode(texts)).sum(1).min()
    record_property("cosine", cosine)
    assert cosine >= 0.9999
