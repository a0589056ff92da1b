"""What release 0.1 offered still works. The fixture was taken from that release, and is never made again."""

import importlib
import json
import pickle
import subprocess
import sys

import pytest

import modelgym_cli
from modelgym_cli.cli.app import app
from modelgym_cli.compat.aliases import MOVED
from tests.support import FIXTURES, graphs
from tests.support.surface import flags_of, json_keys, members_of, resolve

RELEASED = json.loads((FIXTURES / "released_0_1.json").read_text())


def assert_accepts_released_calls(now, then):
    """Released parameters keep their names, defaults and positions, and any new one has a default."""
    then = [parameter.replace("=0.1.0", f"={modelgym_cli.__version__}") for parameter in then]
    # A parameter that was required may gain a default.
    now = [name if (name := parameter.partition("=")[0]) in then else parameter for parameter in now]
    positional_then = [parameter for parameter in then if not parameter.startswith("*")]
    positional_now = [parameter for parameter in now if not parameter.startswith("*")]
    assert positional_now[: len(positional_then)] == positional_then
    assert set(then) <= set(now)
    assert [new for new in set(now) - set(then) if "=" not in new and not new.startswith("**")] == []


@pytest.mark.parametrize("path", RELEASED["signatures"])
def test_a_released_name_keeps_its_signature(path):
    members = members_of(resolve(path))
    for name, parameters in RELEASED["signatures"][path].items():
        assert name in members
        assert_accepts_released_calls(members[name], parameters)


@pytest.mark.parametrize("changed", [["b", "a=1"], ["a=2", "b"], ["a=1", "*b"], ["a=1", "b", "*c"]])
def test_a_changed_signature_is_noticed(changed):
    with pytest.raises(AssertionError):
        assert_accepts_released_calls(changed, ["a=1", "b"])


@pytest.mark.parametrize(("deep", "public"), RELEASED["homes"].items())
def test_a_public_name_is_the_same_object_at_its_released_module(deep, public):
    assert resolve(deep) is resolve(public)
    assert public.partition(":")[2] in modelgym_cli.__all__


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_keeps_its_flags(command):
    assert set(RELEASED["flags"][command]) - set(flags_of(app)[command]) == set()


def test_commands_keep_their_exit_codes_and_json_keys():
    graphs.write_samples("d.npz", graphs.mlp("m.onnx"))
    graphs.encoder("over.onnx", gains={0: 5e4})
    for command, then in RELEASED["commands"].items():
        now = json_keys(app, command)
        assert now["exit"] == then["exit"], command
        assert set(then["keys"]) - set(now["keys"]) == set(), command


@pytest.mark.parametrize("old", MOVED)
def test_every_alias_leads_somewhere(old):
    if ":" in old:
        assert resolve(f"modelgym_cli.{old}") is resolve(f"modelgym_cli.{MOVED[old]}")
    else:
        new = importlib.import_module(f"modelgym_cli.{MOVED[old]}")
        assert importlib.import_module(f"modelgym_cli.{old}").__doc__ == new.__doc__


@pytest.mark.parametrize(
    "program",
    [
        "import modelgym_cli; modelgym_cli.precision.Precision",
        "import modelgym_cli.trt.engine; modelgym_cli.trt.engine.Engine",
        "from modelgym_cli.verification import run; run.verify",
        "from modelgym_cli.recipe import *; SdkForms, Measurements",
        "from modelgym_cli import *; Manifest, Runner, VerifyResult, reporting_to",
    ],
)
def test_each_form_of_import_works_in_a_fresh_process(program):
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_function_that_left_a_module_is_still_found_there():
    assert resolve("modelgym_cli.tensors.profiles:resolve_profiles") is resolve(
        "modelgym_cli.profiles:resolve_profiles"
    )


def test_a_pickle_that_names_a_released_module_loads():
    assert pickle.loads(b"cmodelgym_cli.precision\nPrecision\n(Vint8\ntR.") is modelgym_cli.Precision.INT8
