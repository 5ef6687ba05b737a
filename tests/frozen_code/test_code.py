"""What a launch copies of the user's code, and how a run then imports it."""

import os
import stat

import pytest

from monarch_slurm import InputError
from monarch_slurm.frozen_code import FrozenCode
from monarch_slurm.launch import freeze, source_files
from monarch_slurm.launch.record import LaunchRecord, latest_folder
from monarch_slurm.rundir import RunDir
from tests.frozen_code.projects import RECIPE, copied, git, launch, output_of, write


def test_a_launch_records_the_work_tree_but_for_what_is_no_code(project, capsys):
    write(project, {".gitignore": "local.py\nscratch/\n", "lib/used.py": "a = 1\n", "data.txt": ""})
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "first")
    write(project, {"lib/used.py": "a = 2\n", "lib/untracked.py": "", "bin/local.py": ""})
    write(
        project, {"scratch/a.py": "", "env/pyvenv.cfg": "", "env/b.py": "", "big.py": "#" * 2**21}
    )
    (project / "bin/helper.py").chmod(0o600)
    launch()
    rundir = launch("run.args=again")  # the first launch's copy is not copied

    assert copied(rundir, project) == {
        *("bin/main.py", "bin/helper.py", "lib/used.py", "lib/untracked.py")
    }
    assert "big.py (over 1 MiB), " in (notes := capsys.readouterr().err.replace(".\n", ", "))
    assert "bin/local.py (ignored by git)" in notes
    assert "changed" not in notes
    record, folder = LaunchRecord.latest(rundir), latest_folder(rundir)
    assert (record.git_commit, record.overrides) == (git("rev-parse", "HEAD"), ["run.args=again"])
    assert record.packages["pytest"] == pytest.__version__
    assert (folder / "recipe.yaml").read_text() == RECIPE
    assert "-a = 1\n+a = 2" in (folder / "changes.diff").read_text()
    assert stat.S_IMODE(FrozenCode.of(rundir).copy_of("bin/helper.py").stat().st_mode) == 0o600


def test_in_a_huge_tree_what_is_imported_comes_first(project, monkeypatch, capsys):
    monkeypatch.setattr(source_files, "MAX_FILES", 5)
    write(project / "bin", {f"a{number}.py": "" for number in range(9)})
    write(project / "bin", {"helper.py": "from z.y import x", "z/y/x.py": "from ..w import v"})
    write(project / "bin", {"z/w.py": ""})
    assert copied(launch(), project / "bin") == {
        *("main.py", "helper.py", "z/y/x.py", "z/w.py", "a0.py")
    }
    assert "bin/a1.py (past 5 files" in capsys.readouterr().err


def test_new_code_is_taken_only_by_choice_and_either_way_it_is_said(project, capsys):
    rundir = launch()
    write(project, {"bin/helper.py": "x = 2"})
    launch(keeps_code=True)
    assert "the live code differs: bin/helper.py" in capsys.readouterr().err
    assert FrozenCode.of(rundir).copy_of("bin/helper.py").read_text() == "x = 1"
    launch()
    assert "is taken anew: bin/helper.py" in capsys.readouterr().err
    assert FrozenCode.of(rundir).copy_of("bin/helper.py").read_text() == "x = 2"
    launch("run.freeze=false")
    assert FrozenCode.of(rundir) is None


def test_a_lost_copy_is_an_error_that_new_code_mends(project):
    rundir = launch()
    FrozenCode.of(rundir).folder.rename(project / "elsewhere")
    with pytest.raises(InputError, match="--new-code"):
        launch(keeps_code=True)
    assert "bin/main.py" in copied(launch(), project)


def test_a_job_says_if_the_packages_have_changed(project, monkeypatch, capsys):
    (metadata := project / "site/some_lib-1.0.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(metadata.parent)
    freeze.report_package_changes(rundir := launch())
    assert capsys.readouterr().err == ""
    metadata.rename(metadata.with_name("some_lib-2.0.dist-info"))
    freeze.report_package_changes(rundir)
    assert "some-lib was 1.0 and is 2.0" in capsys.readouterr().err
    assert "gone-lib was 1 and is gone" in freeze.describe_package_changes({"gone-lib": "1"})


@pytest.mark.slow
def test_frozen_code_runs_in_its_own_place_whatever_became_of_its_files(project):
    main = """
        import multiprocessing, pathlib, pkgutil
        import helper, plugins, space.inner

        def show(who):
            data = pathlib.Path(__file__).with_name("data.txt").read_text()
            found = [module.name for module in pkgutil.iter_modules(plugins.__path__)]
            print(who, helper.x, space.inner.y, data, found, flush=True)

        if __name__ == "__main__":
            show("parent")
            child = multiprocessing.get_context("spawn").Process(target=show, args=["child"])
            child.start()
            child.join()
        """
    write(project / "bin", {"main.py": main, "space/inner.py": "y = 1", "data.txt": "old"})
    write(project / "bin", {"plugins/__init__.py": "", "plugins/first.py": ""})
    (project / "link").symlink_to("bin")
    rundir = launch("run.script=link/main.py")
    write(project / "bin", {"main.py": "broken(", "helper.py": "x = 2", "data.txt": "new"})
    write(project / "bin", {"plugins/later.py": ""})
    os.utime(project / "bin/plugins/later.py", (2**32, 2**32))
    (project / "bin/space/inner.py").unlink()
    (project / "bin/space").rmdir()

    output = output_of(f"{project}/link/main.py", rundir)
    assert "parent 1 1 new ['first']\nchild 1 1 new ['first']\n" in output


@pytest.mark.slow
def test_a_module_is_frozen_with_its_package(project):
    write(project, {"app/__init__.py": "", "app/go.py": "from . import b", "app/b.py": "print(1)"})
    rundir = launch("run.script=app.go")
    write(project, {"app/b.py": "print(2)", "app/go.py": "print(3)"})
    assert output_of("app.go", rundir) == "1\n"
    (never_frozen := RunDir("never-frozen")).create()
    assert output_of("app.go", never_frozen) == "3\n"


@pytest.mark.slow
def test_an_editable_install_of_the_work_tree_is_frozen_too(project):
    main = """
        import os, sys
        from importlib.util import spec_from_file_location

        class Editable:  # as setuptools installs it
            def find_spec(self, name, path, target=None):
                file = os.path.abspath("lib/__init__.py")
                return spec_from_file_location(name, file) if name == "mine" else None

        sys.meta_path.append(Editable())
        import mine.part
        """
    write(project, {"bin/main.py": main, "lib/__init__.py": "print(1)", "lib/part.py": "print(1)"})
    git("init", "-q")
    rundir = launch()
    write(project, {"lib/__init__.py": "print(2)", "lib/part.py": "print(2)"})
    assert output_of(f"{project}/bin/main.py", rundir) == "1\n1\n"
