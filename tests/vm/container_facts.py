"""Runs in the image, as a job would. Prints what a job finds there."""

import getpass
import json
import os
import pwd
from pathlib import Path

import tomli

import vramq

vramq.progress(1)
(Path.home() / ".cache").mkdir(exist_ok=True)
account = pwd.getpwuid(os.getuid())
facts = {
    "ids": f"{os.getuid()}:{os.getgid()}",
    "names": [getpass.getuser(), account.pw_name],
    "homes": [str(Path.home()), account.pw_dir],
    "tomli": tomli.__file__,
    "variables": dict(os.environ),
}
print(json.dumps(facts))
