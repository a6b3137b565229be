import shlex
import sys

import pytest

from shoal import ShoalError
from shoal.extras import needs_extra


def test_a_missing_extra_names_its_packages_and_never_shoal():
    with pytest.raises(ShoalError) as refusal, needs_extra("mqtt"):
        raise ModuleNotFoundError(name="paho")
    command = str(refusal.value).partition(": run ")[2]
    assert shlex.split(command) == [sys.executable, "-m", "pip", "install", "paho-mqtt>=2"]
