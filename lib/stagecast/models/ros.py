"""ROS 2 parameter files."""

from typing import Any

import yaml


def parameter_file(parameters: dict[str, Any]) -> str:
    class WithoutAliases(yaml.SafeDumper):  # ROS's parser refuses them
        def ignore_aliases(self, data: object) -> bool:
            return True

    return yaml.dump(
        {"/**": {"ros__parameters": parameters}}, Dumper=WithoutAliases, default_flow_style=None, sort_keys=False
    )
