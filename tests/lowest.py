"""`make test-lowest` runs this too, so that the tests beside it do prove the lower bounds."""

import platform
import re
from importlib import metadata

import pytest
from packaging.version import Version

from support.dependencies import BUILD, DEV, PRODUCT, bound
from support.pythons import OLDEST


def test_python_is_the_oldest():
    assert platform.python_version().startswith(f"{OLDEST}.")


@pytest.mark.parametrize(
    "requirement",
    [each for each in PRODUCT + DEV if not each.marker or each.marker.evaluate()],
    ids=str,
)
def test_a_dependency_is_at_its_lower_bound(requirement):
    assert Version(metadata.version(requirement.name)) == Version(bound(requirement, ">="))


def test_the_oldest_setuptools_built_the_package():
    (setuptools,) = BUILD
    built = "".join(
        each.read_text("WHEEL") or "" for each in metadata.distributions(name="treadle")
    )
    version = re.search(r"Generator: setuptools \((.+)\)", built)[1]
    assert Version(version) == Version(bound(setuptools, ">="))
