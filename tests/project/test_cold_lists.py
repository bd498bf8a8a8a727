"""A `# cold` list that names nothing would lengthen the install, and nobody would notice."""

import ast
import re

from tests.support.programs import ROOT


def test_each_cold_name_is_a_function_of_its_module():
    missing, count = [], 0
    for pxd in [*ROOT.glob("sdk/**/*.pxd"), *ROOT.glob("storage_local/**/*.pxd")]:
        for owner, line in re.findall(r"^# cold(?: in (\w+))?: (.+)", pxd.read_text(), re.M):
            scope = ast.parse(pxd.with_suffix(".py").read_text())
            if owner:
                (scope,) = (node for node in scope.body if getattr(node, "name", "") == owner)
            defined = {node.name for node in scope.body if isinstance(node, ast.FunctionDef)}
            missing += [(pxd.name, name) for name in line.split() if name not in defined]
            count += 1
    assert count
    assert missing == []
