"""Which service manager this machine has."""

import shutil

from .job import Manager, ServiceError
from .launchctl import Launchd
from .systemctl import Systemd


def find_manager(*, system: bool) -> Manager:
    if shutil.which("launchctl"):
        return Launchd(system=system)
    if shutil.which("systemctl"):
        return Systemd(system=system)
    raise ServiceError("this machine has neither launchctl nor systemctl; run `treadle serve`")
