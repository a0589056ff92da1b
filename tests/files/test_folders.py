import os
from pathlib import Path

from PIL import Image

from modelgym_cli import calibrate
from modelgym_cli.files.folders import files_under
from tests.data.reading import read
from tests.support import graphs


def test_links_are_followed_unless_they_lead_back():
    for name in ("data/cat/a.png", "elsewhere/b.png", "data/.hidden"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    for link, target in {"dog": "../elsewhere", "latest": ".", "cat/all": "..", "broken": "gone"}.items():
        Path("data", link).symlink_to(target)
    os.mkfifo("data/pipe")
    assert files_under(Path("data")) == [Path("data/cat/a.png"), Path("data/dog/b.png")]


def test_a_folder_that_cannot_be_read_is_named_once_and_left_out(monkeypatch, caplog):
    Path("data/lost+found").mkdir(parents=True)
    graphs.write_samples("data/a.npz", graphs.mlp("m.onnx"))
    iterdir = Path.iterdir

    def refuse(folder):
        # Permissions do not bind root, as whom tests may run.
        if folder.name == "lost+found":
            raise PermissionError
        return iterdir(folder)

    monkeypatch.setattr(Path, "iterdir", refuse)
    assert files_under(Path("data")) == [Path("data/a.npz")]
    calibrate("m.onnx", data="data")
    assert caplog.text.count("data/lost+found is left out") == 1


def test_samples_in_a_linked_subfolder_are_read_and_never_overwritten(mgym):
    for name in ("data/cat/a.png", "elsewhere/b.png"):
        Path(name).parent.mkdir(parents=True)
        Image.new("RGB", (32, 32)).save(name)
    Path("data/dog").symlink_to("../elsewhere")
    model = graphs.convnet("m.onnx")
    assert len(read(model, "data", mean=(0,), std=(1,))["image"]) == 2
    image = Path("elsewhere/b.png").read_bytes()
    mgym("calibrate", model, "--data", "data", "--mean=0", "--std=1", "-o", "data/dog/b.png", code=2)
    assert Path("elsewhere/b.png").read_bytes() == image
