"""The proxy that runs Slurm's commands for a container."""

import os
import subprocess
import sys

import pytest

from monarch_slurm.errors import SlurmError
from monarch_slurm.slurm import command_proxy, commands


def test_the_go_between_runs_only_slurms_commands_and_in_the_hosts_environment():
    def call(arguments, *, stdin, env):
        if arguments[0] == "scancel":
            raise SlurmError("Invalid job id")
        return f"{arguments} {stdin} {env['ADDED']} {'HOME' in env} {'OF_THE_IMAGE' in env}"

    command_proxy.SlurmProxy(address := command_proxy.new_proxy_address(), call, {})
    inside = f"""
import os
from monarch_slurm.slurm import command_proxy, commands
env = {{name: value for name, value in os.environ.items() if name != "HOME"}}
print(commands.call(["sbatch", "a b"], stdin="script", env=env | {{"ADDED": "1"}}))
commands.cancel("5")
command_proxy.ask({address!r}, ["true"], "", None, 60)
"""
    env = os.environ | {command_proxy.PROXY_VARIABLE: address, "OF_THE_IMAGE": "1"}
    result = subprocess.run([sys.executable, "-c", inside], env=env, capture_output=True, text=True)
    assert result.stdout == "['sbatch', 'a b'] script 1 False False\n"
    assert "true is not one of" in result.stderr


def test_a_go_between_that_is_gone_is_a_slurm_error(monkeypatch):
    monkeypatch.setenv(command_proxy.PROXY_VARIABLE, command_proxy.new_proxy_address())
    with pytest.raises(SlurmError, match="gave no answer"):
        commands.cluster_name()


def test_the_agent_dies_with_its_go_between():
    address = command_proxy.new_proxy_address()

    def started(statement):
        code = f"from monarch_slurm.slurm.command_proxy import *; {statement}; print(); input()"
        command = [sys.executable, "-uc", code]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert process.stdout.readline()
        return process

    with (
        started(f"SlurmProxy({address!r}, None, {{}})") as outside,
        started(f"greet({address!r})") as agent,
    ):
        assert agent.poll() is None
        outside.kill()
        assert agent.wait(30) == -9
