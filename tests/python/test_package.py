"""What the installed package holds. tests/package/check_wheel.sh tries it as a new user would."""

import ast
import enum
import importlib.metadata
import inspect
import re
import sys
from pathlib import Path

import pytest

import warpwire as ww
import warpwire.torch as wt
from support import run
from warpwire import _core

PACKAGE = Path(ww.__file__).parent


@pytest.mark.parametrize("modules", ["warpwire, torch", "torch, warpwire", "warpwire.torch"])
def test_it_imports_in_silence_before_or_after_torch(modules):
    assert run(sys.executable, "-W", "error", "-c", f"import {modules}") == ""


def test_it_needs_and_loads_only_numpy_and_ml_dtypes():
    assert {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in importlib.metadata.requires("warpwire")} == {
        "numpy",
        "ml_dtypes",
    }
    loaded = run(sys.executable, "-c", "import warpwire; print(open('/proc/self/maps').read())")
    assert "libwarpwire" in loaded
    assert not re.findall(r"libtorch|libcuda|libfmt|libspdlog", loaded)


def test_the_versions_agree():
    assert ww.__version__ == importlib.metadata.version("warpwire")
    assert ww.__version__ in run(sys.executable, "-m", "warpwire", "--version")


def test_everything_public_has_a_docstring():
    for thing in [getattr(module, name) for module in (ww, wt) for name in module.__all__]:
        assert thing.__doc__, thing
        for name, member in vars(thing).items():
            if not name.startswith("_") and (inspect.isroutine(member) or isinstance(member, property)):
                assert getattr(thing, name).__doc__, (thing, name)


def test_the_stub_has_the_bindings_names():
    def declared(body):
        return {
            node.target.id if isinstance(node, ast.AnnAssign) else getattr(node, "name", "_"): node for node in body
        }

    def public(names):
        return {name for name in names if not name.startswith("_")}

    assert (PACKAGE / "py.typed").exists()
    stub = declared(ast.parse((PACKAGE / "_core.pyi").read_text()).body)
    assert public(stub) == public(vars(_core))
    for name, node in stub.items():
        if isinstance(node, ast.ClassDef) and not issubclass(getattr(_core, name), enum.Enum):
            assert public(declared(node.body)) == public(vars(getattr(_core, name))), name
