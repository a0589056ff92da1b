from modelgym_cli import verify
from tests.export.helpers import names
from tests.support import checkpoints


def test_one_tower_of_a_multimodal_model(mgym):
    folder = checkpoints.save("llava", "llava")
    assert "--component vision" in mgym("export", folder, code=2).stderr
    assert "vision_tower" in mgym("export", folder, "--component", "ears", code=2).stderr
    assert names(mgym("export", folder, "--component", "vision", "--json").json["inputs"]) == ["pixel_values"]
    assert verify("model.onnx", no_engine=True, against=folder).passed


def test_clip_pairs_any_number_of_images_with_any_number_of_texts(mgym):
    result = mgym("export", checkpoints.save("clip", "clip"), "--json").json
    assert result["outputs"][0] == {"name": "logits_per_image", "dtype": "float32", "shape": ["batch", "texts"]}
    assert names(mgym("export", "clip", "--component", "text", "--json").json["outputs"]) == ["text_embeds"]
