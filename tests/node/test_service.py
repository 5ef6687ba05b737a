"""What an agent tells the controller about its node."""

from monarch_slurm.node import service
from monarch_slurm.recipe.schema import ClusterSection, Recipe


def test_a_later_controller_does_not_wait_for_the_quick_check_again(monkeypatch):
    problems = ["it has no /dev/kfd"]
    monkeypatch.setattr(service, "quick_check", lambda *_: problems.pop())
    monkeypatch.setattr(service.NodeService, "current", service.NodeService(Recipe(), {}), False)
    assert [service.check(), service.check()] == ["it has no /dev/kfd"] * 2


def test_the_description_has_the_latest_placements_and_no_secrets(tmp_path):
    recipe = Recipe(cluster=ClusterSection(sysfs=str(tmp_path)))
    node = service.NodeService(recipe, {"NCCL_DEBUG": "INFO", "NCCL_TOKEN": "x", "HOME": "/"})
    for count in (2, 3, 2):
        node.placer.plan(count, None, 0)
    found = node.describe()
    assert (len(found["seats"]), found["environment"]) == (2, {"NCCL_DEBUG": "INFO"})
