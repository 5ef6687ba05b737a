"""The manual's commands, recipes, keys, messages and links are those of the product."""

import itertools
import re
import shlex

import pytest

from monarch_slurm import cli, load_recipe
from monarch_slurm.launch.sweep import split_words
from monarch_slurm.recipe.keys import KEYS, SECTIONS
from tests.support.manual import PAGES, blocks, inline_code, prose
from tests.support.runs import REPOSITORY, TINY

PARSER = cli.build_parser()
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def commands(page):
    """Each as its arguments. Optional parts of a synopsis are taken, with their first choice."""
    lines = "".join(blocks(page, "sh", "")).replace("\\\n", "").splitlines()
    for line in lines + inline_code(page):
        if found := re.match(r"(?:\$ |.*\$\()?monarch-slurm ([^)]+)", line):
            text = found[1].replace("[key=value ...]", "")
            text = re.sub(r"\[(--[^]|]*)[^]]*\]", r"\1", text)
            yield ["1" if word in ("N", "STEP") else word for word in shlex.split(text, True)]


@each_page
def test_commands_parse_and_their_recipes_load(page, monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    for words in commands(page):
        if words == ["run"]:  # the command's name in a sentence
            continue
        arguments, rest = PARSER.parse_known_args(words)
        assert not rest or ("overrides" in arguments and all("=" in word for word in rest)), words
        recipe = getattr(arguments, "recipe", None) or ""
        overrides = [*getattr(arguments, "overrides", []), *rest]
        if recipe.startswith("recipes/") or overrides:
            grid, fixed = split_words(overrides) if words[0] == "sweep" else ({}, overrides)
            axes = [[f"{key}={value}" for value in values] for key, values in grid.items()]
            for choice in itertools.product(*axes):
                load_recipe(recipe if recipe.startswith("recipes/") else TINY, [*fixed, *choice])


def test_the_commands_are_found():
    found = [words for page in PAGES for words in commands(page)]
    assert ["init"] in found
    assert ["completion", "bash"] in found
    assert len(found) > 60


@each_page
def test_recipe_fragments_load(page, tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", str(tmp_path))
    for shipped in (REPOSITORY / "recipes").iterdir():
        (tmp_path / shipped.name).symlink_to(shipped)
    for text in blocks(page, "yaml"):
        (fragment := tmp_path / "fragment.yaml").write_text(text)
        load_recipe(fragment)


@each_page
def test_keys_exist(page):
    named = (re.fullmatch(r"(\w+)(\.[a-z_0-9]+)([=:].*)?", code) for code in inline_code(page))
    keys = {found[1] + found[2] for found in named if found and found[1] in SECTIONS}
    assert {key for key in keys if not key.endswith((".py", ".yaml"))} - KEYS.keys() == set()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", prose(REPOSITORY / "README.md"), re.M)
    assert sorted(listed) == sorted(page.name for page in REPOSITORY.glob("docs/*.md"))


def test_troubleshooting_quotes_real_messages():
    source = "".join(path.read_text() for path in REPOSITORY.glob("monarch_slurm/**/*.py"))
    said = re.sub(r'"\n +f?"', "", source)  # a message may go over several lines
    messages = prose(REPOSITORY / "docs/troubleshooting.md").partition("## Checking a cluster")[0]
    cells = re.findall(r"^\| (`.*?) \|", messages, re.M)
    quoted = re.findall(r"`(.*?)`", " ".join(cells))
    assert quoted
    assert [message for message in quoted if message not in said] == []


def test_the_architecture_page_names_real_files():
    paths = [f"/{path.relative_to(REPOSITORY)}" for path in REPOSITORY.glob("[mt]*/**/*.py")]
    named = [
        code for code in inline_code(REPOSITORY / "docs/architecture.md") if code[-3:] == ".py"
    ]
    assert len(named) > 50
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in paths)] == []
