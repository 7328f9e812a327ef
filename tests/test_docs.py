"""The manual's commands, config, links and lists. test_tutorial.py and tests/workflow run its longer examples."""

import inspect
import re
import shlex

import jsonschema
import pytest
import yaml

import stagecast
from stagecast import errors
from stagecast.cli.arguments import build_parser
from stagecast.cli.json_schema import json_schema
from tests.support import HAS_GPU, ROOT, code_blocks

MANUAL = [str(path.relative_to(ROOT)) for path in sorted(ROOT.glob("docs/**/*.md"))]
PAGES = ["README.md", "CHANGELOG.md", *MANUAL]
API = (ROOT / "docs/api.md").read_text()
WITHOUT_ARGUMENTS = ("Backend", "StageContext", "StagecastError")  # they have those of str, dict and Exception


@pytest.mark.parametrize("page", PAGES)
def test_commands_parse_config_is_valid_and_links_lead_somewhere(page):
    for line in "".join(code_blocks(page, "sh")).splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "stagecast" and arguments[0] != "run":
            build_parser().parse_args(arguments)
    schema = {key: value for key, value in json_schema("model").items() if key not in ("required", "oneOf")}
    for config in filter(None, map(yaml.safe_load, code_blocks(page, "yaml"))):
        if config.keys() & schema["properties"].keys():
            jsonschema.validate(config, schema)
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_index_leads_to_every_page():
    index = (ROOT / "docs/index.md").read_text()
    names = [page.removeprefix("docs/") for page in MANUAL]
    assert [name for name in names if f"]({name})" not in index] == ["index.md"]


@pytest.mark.parametrize("name", stagecast.__all__)
def test_the_api_page_has_each_public_name_with_its_arguments(name):
    section = re.search(rf"^### {name}\n(.*?)(?=^#|\Z)", API, re.DOTALL | re.MULTILINE)
    assert section
    if name not in WITHOUT_ARGUMENTS:
        arguments = inspect.signature(getattr(stagecast, name)).parameters
        assert [each for each in arguments if not re.search(rf"[`( *]{each}[`,)=]", section[1])] == []


def test_the_api_page_has_each_error():
    classes = [name for name, _ in inspect.getmembers(errors, inspect.isclass) if name.endswith("Error")]
    assert [name for name in classes if f"`{name}`" not in API] == []


@pytest.mark.parametrize("family", ["centerpoint", "bevfusion", "ptv3"])
@pytest.mark.slow
def test_each_demos_command_makes_a_checkpoint(project, family):
    (command,) = code_blocks(f"docs/{family}.md", "sh")
    project.use_shipped(f"{family}_demo", fit={"steps": 2, "batch_size": 1})
    output = project.stagecast(*shlex.split(command if HAS_GPU else command.replace("--device cuda", ""))[1:])
    assert "step 2/2" in output
    made, shipped = (folder / f"weights/{family}_demo.safetensors" for folder in (project.folder, ROOT))
    assert made.stat().st_size == shipped.stat().st_size
