"""The manual's commands, config and links. Its longer command blocks run in tests/workflow, from an installed copy."""

import re
import shlex

import jsonschema
import pytest
import yaml

from stagecast.cli.arguments import build_parser
from stagecast.cli.json_schema import json_schema
from tests.support import HAS_GPU, ROOT, code_blocks

PAGES = ["README.md", *(str(path.relative_to(ROOT)) for path in sorted(ROOT.glob("docs/*.md")))]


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


@pytest.mark.parametrize("family", ["centerpoint", "bevfusion", "ptv3"])
@pytest.mark.slow
def test_each_demos_command_makes_a_checkpoint(project, family):
    (command,) = code_blocks(f"docs/{family}.md", "sh")
    project.use_shipped(f"{family}_demo", fit={"steps": 2, "batch_size": 1})
    output = project.stagecast(*shlex.split(command if HAS_GPU else command.replace("--device cuda", ""))[1:])
    assert "step 2/2" in output
    made, shipped = (folder / f"weights/{family}_demo.safetensors" for folder in (project.folder, ROOT))
    assert made.stat().st_size == shipped.stat().st_size
