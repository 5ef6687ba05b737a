"""Configuration files and a child `python` are frozen, and what a run writes is not."""

import json
import os
import subprocess
import sys

import pytest

from monarch_slurm import load_recipe
from monarch_slurm.frozen_code import FrozenCode
from monarch_slurm.launch.preflight import check_launch
from monarch_slurm.launch.record import LaunchOrigin
from monarch_slurm.rundir import events
from tests.frozen_code.projects import RUNNER, copied, git, launch, output_of, write


def run(project, rundir):
    return output_of(f"{project}/bin/main.py", rundir)


def printed(project, rundir):
    """Returns the script's lines, without our notes."""
    return [line for line in run(project, rundir).splitlines() if not line.startswith("note: ")]


def test_configuration_is_copied_and_data_and_secrets_are_not(project, capsys):
    wanted = {"conf/model/big.YAML": "a: 1", "ds.json": "{}", "pyproject.toml": "a = 1"}
    wanted |= {"mine/named.yaml": "base: ../mine/base.yaml", "mine/base.yaml": "a: 1"}
    wanted |= {"flags.txt": "--lr=1", "settings": "a 1", "token_classification.yaml": "a: 1"}
    write(project, {"hf_token.yaml": "a: 1"})
    write(project, wanted | {".gitignore": "mine/", "mine/other.yaml": "a: 1", "text.txt": "hi"})
    write(project, {"model/config.json": "{}", "model/w.safetensors": "", "credentials.json": "{}"})
    write(project, {"large.json": " " * 2**21, "control.yaml": "a: 1", "wandb/config.yaml": "a: 1"})
    write(project, {"out/done.json": "{}", "state.json": "{}", "bin/helper.py": "'state.json'"})
    write(project, untracked := {"ds_config.json": "{}", "configs/big.json": "{}"})
    git("init", "-q")
    git("add", "ds.json", "model", "credentials.json", "large.json")
    arguments = "run.args=--from=mine/named.yaml @flags.txt --config settings --data text.txt"
    rundir = launch(arguments, "run.live_files=[control.*]")
    assert copied(rundir, project) == {"bin/main.py", "bin/helper.py", *wanted, *untracked}
    notes = capsys.readouterr().err
    assert "credentials.json (named like a secret)" in notes
    assert "state.json (JSON that git does not track)" in notes and "done.json" not in notes


def test_a_resume_keeps_the_configuration_and_adds_what_new_arguments_name(project, capsys):
    write(project, {"a.yaml": "1", "b.yaml": "1", "bin/c.yaml": "1"})
    rundir = launch("run.args=a.yaml")
    write(project, {"a.yaml": "2", "b.yaml": "2"})
    launch("run.args=a.yaml b.yaml", "run.live_files=[bin/c.yaml]", keeps_code=True)
    assert "the live code differs: a.yaml" in capsys.readouterr().err
    code = FrozenCode.of(rundir)
    assert [code.copy_of(name).read_text() for name in ("a.yaml", "b.yaml")] == ["1", "2"]
    assert code.copy_of("bin/c.yaml") is None


def test_new_code_drops_the_markers_of_earlier_changes_even_if_the_files_are_the_same(project):
    FrozenCode.of(rundir := launch()).markers.mkdir()
    launch()
    assert not FrozenCode.of(rundir).markers.exists()


def test_no_resume_takes_the_recipe_file_for_changed_code(project, capsys):
    git("init", "-q")
    launch()
    for keeps_code in (True, False):
        checked = check_launch(
            load_recipe("recipe.yaml"), 1, origin=LaunchOrigin(keeps_code=keeps_code)
        )
        checked.claim().append(events.Finished(state="stopped"))
    assert "recipe.yaml" not in capsys.readouterr().err


@pytest.mark.slow
def test_every_way_of_reading_gives_the_launchs_configuration(project):
    main = """
        import configparser, io, os, pathlib, pickle, runpy, shutil, tarfile, tempfile
        from omegaconf import OmegaConf

        here = pathlib.Path(__file__).parent
        tempfile.TemporaryFile(dir=here).close()
        os.system("cp bin/a.yaml by-shell.txt")
        os.symlink(here / "a.yaml", "a.yaml")
        os.remove("a.yaml")
        shutil.copy("bin/a.yaml", "by-python.txt")
        with tarfile.open("code.tar", "w") as archive:
            archive.add("bin/a.yaml")
        (parser := configparser.ConfigParser()).read(here / "b.ini")
        print(
            OmegaConf.load("bin/a.yaml").a,
            (here / "a.yaml").read_text()[3:],
            open("by-python.txt").read()[3:],
            tarfile.open("code.tar").extractfile("bin/a.yaml").read().decode()[3:],
            pickle.loads(pickle.dumps(open))("current.yaml").read(),
            parser["s"]["a"],
            os.path.isfile("bin/gone.json") and open("bin/gone.json").read(),
            runpy.run_path("bin/helper.py")["x"],
        )
        """
    write(project, {"bin/main.py": main, "bin/a.yaml": "a: 1", "bin/b.ini": "[s]\na = 1"})
    write(project, {"bin/gone.json": "1", "one.yaml": "1", "two.yaml": "2"})
    (link := project / "current.yaml").symlink_to("one.yaml")
    rundir = launch("run.args=current.yaml bin/gone.json")
    write(project, {"bin/a.yaml": "a: 222", "bin/b.ini": "[s]\na = 2", "bin/helper.py": "x = 2"})
    (project / "bin/gone.json").unlink()
    link.unlink()
    link.symlink_to("two.yaml")
    output = run(project, rundir)
    assert output.startswith("1 1 1 1 1 1 1 1\n"), output
    assert "bin/a.yaml has changed since the launch" in output
    assert (project / "bin/a.yaml").read_text() == "a: 222"


@pytest.mark.slow
def test_a_child_python_runs_the_launchs_code_and_configuration(project):
    main = """
        import os, subprocess, sys
        subprocess.run([sys.executable, "bin/child.py", "file"])
        subprocess.run([sys.executable, "-m", "child", "module"], cwd="bin")
        subprocess.run([sys.executable, "bin/child.py", "env"], env={"PYTHONPATH": "site"})
        os.system(f"sh -c '{sys.executable} bin/child.py shell'")
        """
    child = """
        import builtins, os, sys, helper
        text = open(os.path.join(os.path.dirname(__file__), "a.yaml")).read()
        print(sys.argv[1], __name__, helper.x, text, hasattr(builtins, "customized"))
        """
    site = {"site/sitecustomize.py": "import builtins; builtins.customized = True"}
    write(project, {"bin/main.py": main, "bin/child.py": child, "bin/a.yaml": "1", **site})
    rundir = launch()
    write(project, {"bin/child.py": "half an edit(", "bin/helper.py": "x = 2", "bin/a.yaml": "2"})
    ways = ("file", "module", "env", "shell")
    assert printed(project, rundir) == [f"{way} __main__ 1 1 {way == 'env'}" for way in ways]


WRITERS = """
    import os, pathlib, shutil, subprocess, sys
    os.chdir(os.path.dirname(__file__))

    def by_descriptor(name, text):
        os.write(os.open(name, os.O_WRONLY), text.encode())

    def by_rename(name, text):
        pathlib.Path("aside").write_text(text)
        os.replace("aside", name)

    def by_folder(name, text):
        os.mkdir("aside")
        pathlib.Path("aside/n.json").write_text(text)
        shutil.rmtree("folder")
        os.rename("aside", "folder")

    def by_python(name, text):
        subprocess.run([sys.executable, "-c", f"open({name!r}, 'w').write({text!r})"])

    WRITERS = {
        "open.json": lambda name, text: pathlib.Path(name).write_text(text),
        "update.json": lambda name, text: open(name, "r+").write(text),
        "descriptor.json": by_descriptor,
        "rename.json": by_rename,
        "folder/n.json": by_folder,
        "python.json": by_python,
    }
    for name, writer in WRITERS.items():
        writer(name, str(int(open(name).read()) + 1))
    print(*[open(name).read() for name in WRITERS])
    """


@pytest.mark.slow
def test_what_a_script_writes_is_read_back_and_outlasts_a_restart(project):
    names = ["open", "update", "descriptor", "rename", "folder/n", "python"]
    files = {f"{name}.json": "0" for name in names}
    write(project / "bin", files | {"main.py": WRITERS})
    git("init", "-q")
    git("add", ".")
    rundir = launch()
    assert copied(rundir, project / "bin") >= files.keys()
    assert run(project, rundir) == "1 1 1 1 1 1\n"
    assert run(project, rundir) == "2 2 2 2 2 2\n"


@pytest.mark.slow
def test_a_script_sees_what_its_commands_do_to_its_state_and_output(project):
    main = """
        import os, subprocess
        before = open("bin/state.json").read()
        subprocess.run(["bash", "up.sh"], check=True)
        os.system("rm -f bin/out/*.json")
        print(before, open("bin/state.json").read(), os.path.exists("bin/out/done.json"))
        """
    write(project, {"bin/main.py": main, "bin/state.json": "1", "bin/out/done.json": "1"})
    write(project, {"up.sh": "printf 2 > bin/state.json"})
    assert run(project, launch()) == "1 2 False\n"


@pytest.mark.slow
def test_a_change_while_the_script_awaited_a_command_is_refused_until_the_user_decides(project):
    main = """
        import os, subprocess
        if not os.path.exists("ran"):
            subprocess.run(["sh", "-c", "touch ran bin/same.yaml; printf 2 > bin/a.yaml"])
            os.system("rm bin/b.*")
            subprocess.run("printf 2 > bin/c.yaml; false", shell=True)
        for name in ("a", "b", "c", "same"):
            try:
                print(os.path.exists(path := f"bin/{name}.yaml") and open(path).read())
            except RuntimeError as error:
                print(error)
        """
    files = {f"bin/{name}.yaml": "1" for name in ("a", "b", "c", "same")}
    write(project, files | {"bin/main.py": main})
    a, b, c, same = printed(project, rundir := launch())
    for error, name, command in ((a, "a", "touch ran"), (b, "b", "rm bin/b.*"), (c, "c", "false")):
        assert f"bin/{name}.yaml" in error and command in error and "run.live_files" in error
    assert same == "1"
    write(project, {"bin/same.yaml": "edited later"})
    # A wrapper that crashed must not keep its restart from reading the launch's configuration.
    assert printed(project, rundir) == [a, b, "1", "1"]
    launch("run.live_files=[bin/a.yaml]", keeps_code=True)
    a, b, *_ = printed(project, rundir)
    assert a == "2" and "run.live_files" in b
    os.unlink(b.partition(" delete ")[2].removesuffix(" if it exists, and resume."))
    assert printed(project, rundir) == ["2", "1", "1", "1"]


@pytest.mark.slow
def test_what_a_command_has_just_written_is_not_hidden_by_the_copy(project):
    main = """
        import subprocess
        child = subprocess.Popen("printf 2 > bin/a.yaml; echo", shell=True, stdout=subprocess.PIPE)
        child.stdout.readline()
        try:
            print(open("bin/a.yaml").read())
        except RuntimeError as error:
            print(error)
        """
    write(project, {"bin/main.py": main, "bin/a.yaml": "1"})
    assert "it is not known which version to read" in run(project, launch())


@pytest.mark.slow
def test_an_edit_beside_a_background_command_or_a_child_python_stays_out_of_the_run(project):
    main = """
        import os, subprocess, sys, time
        def have_edited(name):
            print(name, flush=True)
            input()
        running = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        stopped = subprocess.Popen(["sh", "-c", "trap 'exit 0' TERM; echo; while :; do :; done"],
                                   stdout=subprocess.PIPE)
        stopped.stdout.readline()
        have_edited("a")
        stopped.terminate()
        assert stopped.wait() == 0
        subprocess.run([sys.executable, "-Sc", "print('b', flush=True); input()"])
        monotonic, time.monotonic = time.monotonic, lambda: monotonic() + 3600
        running.communicate()
        print(open("bin/a.yaml").read(), open("bin/b.yaml").read())
        """
    write(project, {"bin/main.py": main, "bin/a.yaml": "1", "bin/b.yaml": "1"})
    env = os.environ | {"MONARCH_SLURM_RUN_DIR": str(launch())}
    command = [sys.executable, "-P", "-c", RUNNER, f"{project}/bin/main.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, **pipes) as script:
        for _ in range(2):
            write(project, {f"bin/{script.stdout.readline().strip()}.yaml": "2"})
            print(file=script.stdin, flush=True)
        assert script.stdout.read() == "1 1\n"


ADD_RESULT = """
    import json, os
    results = json.load(open("bin/results.json"))
    json.dump([*results, os.environ["MONARCH_SLURM_RUN_DIR"][-1]], open("bin/results.json", "w"))
    """


@pytest.mark.slow
def test_runs_that_add_to_one_file_lose_nothing(project):
    write(project, {"bin/main.py": ADD_RESULT, "bin/results.json": "[]"})
    for rundir in [launch("run.dir=a"), launch("run.dir=b")]:
        assert run(project, rundir) == ""
    assert json.loads((project / "bin/results.json").read_text()) == ["a", "b"]


@pytest.mark.slow
def test_a_write_that_would_undo_someone_elses_is_refused_and_a_restart_keeps_both(project):
    write(project, {"bin/main.py": ADD_RESULT, "bin/results.json": "[]"})
    rundir = launch("run.dir=a", "run.args=bin/results.json")
    write(project, {"bin/results.json": '["by hand"]'})
    assert "its write would undo that change" in run(project, rundir)
    assert run(project, rundir) == ""
    assert json.loads((project / "bin/results.json").read_text()) == ["by hand", "a"]


@pytest.mark.slow
def test_a_copy_of_release_0_2_0_has_no_index_and_no_configuration_and_still_runs(project):
    write(project, {"bin/main.py": "import helper; print(helper.x, open('bin/a.yaml').read())"})
    rundir = launch()
    FrozenCode.of(rundir).index.unlink()
    write(project, {"bin/helper.py": "x = 2", "bin/a.yaml": "live"})
    launch(keeps_code=True)
    assert run(project, rundir) == "1 live\n"
