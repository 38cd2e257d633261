import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from nbdist import doctor
from nbdist.machine.imports import check_imports

SCRIPT = """\
import torch
import torch.nn.functional as F
from torch import optim
from torch.utils.tensorboard import SummaryWriter
from helpers import decompose

torch.set_deterministic(True)
if hasattr(torch, "gone_1"):
    torch.gone_1()
try:
    from torch.distributed.gone_2 import thing
except ImportError:
    pass
if torch.__version__ < "1.8":
    torch.gone_3()
torch.mine = 1
print(torch.mine, torch.ops.mine.op, torch.distributed.ProcessGroupNCCL, torch.Tensor.anything)
optim = optim.SGD([torch.distributed.fsdp.wrap.ModuleWrapPolicy])
optim.step()

def loss(x: torch.Gone4):
    return F.cross_entrophy(x).mean()
"""


def test_names_that_the_installed_torch_lacks(project):
    (project / "train.py").write_text(SCRIPT)
    (project / "helpers.py").write_text(
        "import torch\n\ndef decompose(x):\n  return torch.eig(x)\n"
    )

    verdict = doctor("train.py", device="cpu")

    assert (verdict.outcome, verdict.cause) == ("failed", "version-mismatch")
    assert [
        (Path(found.location.file).name, found.location.line, found.confidence, *found.fixes)
        for found in (verdict, *verdict.also)
    ] == [
        ("train.py", 7, "proven", "Use torch.use_deterministic_algorithms instead."),
        ("train.py", 22, "likely", "Use torch.nn.functional.cross_entropy instead."),
        ("helpers.py", 4, "likely", "Use torch.linalg.eig instead."),
    ]


def install(folder, name, version, *requirements):
    info = folder / f"{name}-{version}.dist-info"
    info.mkdir(parents=True)
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requirements)]
    (info / "METADATA").write_text("\n".join(lines))


def test_libraries_against_each_others_requirements(project, cuda_torch, monkeypatch):
    site = project / "site"
    install(site, "torch", "2.6.0a0+nv25")
    install(site, "accelerate", "1.0.0", "torch>=2.6")
    install(site, "peft", "0.9.0", "accelerate", 'trl>9; extra == "dev"')
    install(site, "transformers", "4.51.0")
    install(site, "trl", "0.19.0", "accelerate>=1.4", 'peft>=0.15; extra == "peft"')
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")

    verdict = doctor("train.py", device="cpu")

    assert (verdict.outcome, verdict.cause) == ("suspect", "version-mismatch")
    assert [line for line in verdict.evidence if not line.startswith("torch")] == [
        "trl 0.19.0 needs accelerate>=1.4, and 1.0.0 is installed",
        "trl 0.19.0 needs peft>=0.15, and 0.9.0 is installed",
    ]


def test_a_torch_that_cannot_be_imported(project):
    (project / "site/torch").mkdir(parents=True)
    (project / "site/torch/version.py").write_text("__version__ = '2.6.0'")
    (project / "site/torch/__init__.py").write_text("raise ImportError('a.so: undefined symbol')")
    verdict = doctor("PYTHONPATH=site train.py", device="cpu")
    assert (verdict.outcome, verdict.cause) == ("failed", "version-mismatch")
    assert "a.so: undefined symbol" in verdict.evidence[0]


@pytest.mark.skipif(not find_spec("accelerate"), reason="needs accelerate")
def test_a_large_healthy_script_is_not_accused():
    script = Path(find_spec("accelerate").origin).with_name("state.py")
    verdict = doctor([str(script)], device="cpu")
    assert verdict.outcome == "ok", verdict
    assert any(line.startswith("Every torch name") for line in verdict.evidence)


def problems_of(project, script, **modules):
    for name, source in {"train": script, **modules}.items():
        file = project / f"{name.replace('__', '/', 1)}.py"
        file.parent.mkdir(exist_ok=True)
        file.write_text(source)
    found = check_imports(sys.executable, os.environ, str(project / "train.py"), project)
    return [(Path(p.file).name, p.line, p.module, p.certain) for p in found]


@pytest.mark.parametrize(
    ("script", "modules", "expected"),
    [
        ("x = 1\nprint(x\n", {}, ("train.py", 2, None, True)),
        ("x = 1\nreturn x\n", {}, ("train.py", 2, None, True)),
        ("import own\n", {"own": "if 1:\npass\n"}, ("own.py", 2, None, True)),
        ("import os, absent.part\n", {}, ("train.py", 1, "absent", True)),
        ("from pkg import a\n", {"pkg__a": "from .b import c"}, ("a.py", 1, "pkg.b", True)),
        (
            "def main():\n  import absent\nif __name__ == '__main__':\n  main()\n",
            {},
            ("train.py", 2, "absent", True),
        ),
        ("import sys\nif sys.argv[1:]:\n  import absent\n", {}, ("train.py", 3, "absent", False)),
        ("import sys\nsys.path.append('..')\nimport far\n", {}, ("train.py", 3, "far", False)),
        (
            "import own\n",
            {"own": "if __name__ == '__main__':\n  import absent\n"},
            ("own.py", 2, "absent", False),
        ),
        ("try:\n  import absent\nexcept ImportError:\n  pass\n", {}, None),
        ("import os.path\nfrom own import name\n", {"own": "import train\nname = 1\n"}, None),
    ],
)
def test_syntax_errors_and_missing_imports(project, script, modules, expected):
    assert problems_of(project, script, **modules) == ([expected] if expected else [])


def test_a_script_that_cannot_start_is_not_called_ready(project):
    (project / "train.py").write_text("import own\nimport absent\n")
    (project / "own.py").write_text("def broken(:\n")
    verdict = doctor("train.py", device="cpu")
    assert (verdict.outcome, verdict.location.line) == ("failed", 1)
    assert verdict.summary.startswith("own.py:1 does not compile: SyntaxError")
    assert verdict.also[0].summary.startswith("train.py:2 imports absent, which ")
