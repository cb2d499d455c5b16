"""Tests that need a program which a user may not have."""

import os
import shutil

import pytest


def need(program, why):
    """The program's path. Without it the test is skipped, but in CI it fails."""
    if found := shutil.which(str(program), path=os.environ.get("PATH", "") + os.pathsep + "/usr/sbin"):
        return found
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed: {why}")
