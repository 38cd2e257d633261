import pytest

from nbdist.errors import NbdistError
from nbdist.launching import LaunchOptions, resolve

CONFIG = "distributed_type: FSDP\nnum_processes: 3\nfsdp_config:\n  fsdp_version: 2\n"


def launch_with(project, content):
    (project / "x.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return resolve("accelerate launch --config_file x.yaml train.py", LaunchOptions(device="cpu"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_as_windows_saves_it(project, encoding):
    spec = launch_with(project, CONFIG.replace("\n", "\r\n").encode(encoding))
    assert (spec.nproc, spec.env["FSDP_VERSION"]) == (3, "2")


def test_values_that_yaml_reads_as_something_else(project):
    spec = launch_with(project, "distributed_type: NO\nmixed_precision: no\ngpu_ids: 0\n")
    assert spec.nproc == 1
    assert (spec.env["ACCELERATE_MIXED_PRECISION"], spec.env["CUDA_VISIBLE_DEVICES"]) == ("no", "0")


def test_the_default_file_is_used_and_named(project):
    default = project / "hf/accelerate/default_config.yaml"
    default.parent.mkdir(parents=True)
    default.write_text("distributed_type: MULTI_CPU\nnum_processes: 3\nnum_procs: 4\n")
    spec = resolve("accelerate launch train.py", LaunchOptions())
    assert (spec.nproc, spec.device) == (3, "cpu")
    assert str(default) in spec.notices[0]
    assert spec.notices[1].startswith("num_procs in")


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (CONFIG + "\tdebug: true\n", "fix line 5"),
        ("", "no settings"),
        (b"\x80\x81", "UTF-8"),
        ("num_processes: 2", "distributed_type"),
        (CONFIG.replace("3", "three"), "num_processes"),
        (CONFIG + "mixed_precision: {a: 1}", "plain value"),
        (CONFIG + "deepspeed_config: ds.json", "deepspeed_config"),
        ("distributed_type: !!python/name:os.system", "fix line 1"),
    ],
)
def test_a_broken_file_is_named(project, content, named):
    with pytest.raises(NbdistError, match=named):
        launch_with(project, content)
