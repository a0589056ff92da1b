import pytest

from modelgym_cli import InputError
from modelgym_cli.data.labelled.classes import match_classes


def match(labels, names):
    return list(match_classes([(label, "here") for label in labels], names).values())


def test_names_that_are_digits_are_read_in_one_way(caplog):
    stars = ["1", "2", "3"]
    assert match([0, 1, 2], stars) == [0, 1, 2] and not caplog.text
    assert match([1, 2, 3], stars) == [0, 1, 2] and "taken as the name of class 0" in caplog.text


def test_a_name_that_two_classes_share_is_refused():
    names = ["crane", "tabby, tabby cat", "crane", "cardigan", "Cardigan, Cardigan Welsh corgi"]
    assert match(["Tabby_Cat", "cardigan", 2], names) == [1, 3, 2]
    with pytest.raises(InputError, match="several classes named 'crane'"):
        match(["crane"], names)
