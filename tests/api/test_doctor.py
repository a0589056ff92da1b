import pytest

from modelgym_cli import diagnose
from modelgym_cli.api import doctor


@pytest.mark.parametrize("missing", ["tokenizers", "pillow", "soundfile", "soxr"])
def test_reading_data_needs_each_package_of_the_data_extra(monkeypatch, missing):
    monkeypatch.setattr(doctor, "_installed_version", lambda package: None if package == missing else "1.0")
    abilities = {ability.name: ability for ability in diagnose().abilities}
    reading = abilities["read text and images"]
    assert not reading.available
    assert reading.detail == f"Not installed: {missing}."
    assert "[data]" in reading.hint
