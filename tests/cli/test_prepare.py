import json

from monarch_slurm.cli import main
from tests.rocm.trees import small_node


def test_the_topology_command_reads_a_tree_and_refuses_another_folder(tmp_path, capsys):
    small_node(tmp_path, 2)
    kfd = tmp_path / "class/kfd/kfd/topology"
    for source in (["--sysfs", str(kfd)], [f"cluster.sysfs={tmp_path}"]):
        assert main(["doctor", "--topology", *source, "--json"]) == 0
        gpus = json.loads(capsys.readouterr().out)["gpus"]
        assert len(gpus) == 2
        assert all({"gfx", "hive", "numa_node", "memory_bytes"} <= gpu.keys() for gpu in gpus)
    assert main(["doctor", "--topology", "--sysfs", str(tmp_path)]) == 2
    assert "not a KFD topology directory" in capsys.readouterr().err
    assert main(["doctor", "--sysfs", str(kfd)]) == 2
    assert main(["doctor", "--topology", f"cluster.sysfs={tmp_path}/mistyped"]) == 2
