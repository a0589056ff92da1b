from pathlib import Path

from modelgym_cli.files.digests import files_under


def test_links_are_followed_unless_they_lead_back():
    for name in ("data/cat/a.png", "elsewhere/b.png", "data/.hidden"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    for link, target in {"dog": "../elsewhere", "latest": ".", "cat/all": "..", "broken": "gone"}.items():
        Path("data", link).symlink_to(target)
    assert files_under(Path("data")) == [Path("data/cat/a.png"), Path("data/dog/b.png")]
