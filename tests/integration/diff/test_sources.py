"""The user's source files reach the state."""

from tests.support import launch, write_script

KEY = "hf_" + "a1B2" * 8


def test_own_files_are_kept_as_they_were_loaded_and_without_secrets(tmp_path):
    helper = write_script(tmp_path, f"KEY = '{KEY}'\npassword = KEY\n", "helper.py")
    large = write_script(tmp_path, "# padding\n" * 30_000, "large.py")
    write_script(tmp_path, "", "unused.py")
    script = write_script(tmp_path, "import json, helper, large\nbreakpoint()\nimport late\n")
    late = write_script(tmp_path, "x = 1\n", "late.py")
    loaded = script.read_text()
    with launch(script) as cluster:
        cluster.resume()
        cluster.wait_for(lambda state: state.status == "paused")  # a rank may start late
        script.write_text("edited while it is paused\n")
        cluster.resume()
        assert cluster.state.sources == {
            str(script): loaded,
            str(helper): "KEY = '***'\npassword = KEY\n",
            str(late): "x = 1\n",
        }
        assert list(cluster.state.source_checksums) == [str(large)]
