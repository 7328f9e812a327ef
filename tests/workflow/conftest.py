import shutil

import pytest

from tests.support import Project, assert_brief
from tests.workflow.small import start


@pytest.fixture(scope="session")
def deployed_once(tmp_path_factory):
    project = start(Project(tmp_path_factory.mktemp("deployed")))
    assert_brief(project.run())
    return project.folder


@pytest.fixture
def deployed(deployed_once, project):
    shutil.copytree(
        deployed_once, project.folder, dirs_exist_ok=True, copy_function=shutil.copy
    )  # with new dates, in any order
    return project
