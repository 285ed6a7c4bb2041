"""A site's user who has put Slurm's commands on PATH."""

import os
import subprocess

from tests.support.processes import until


class SlurmUser:
    def __init__(self, site, folder):
        self.site, self.folder = site, folder
        path = site.run("slurm", "path").stdout.strip()
        self.env = os.environ | site.variables | {"PATH": f"{path}:{os.environ['PATH']}"}

    def run(self, line, status=0, input="", timeout=150):
        """Runs a shell line. A status of None accepts any."""
        done = subprocess.run(
            [*self.site.prefix, "bash", "-c", line],
            env=self.env,
            cwd=self.folder,
            input=input,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert status in (None, done.returncode), (done.returncode, done.stdout, done.stderr)
        return done

    def __call__(self, line, **options):
        return self.run(line, **options).stdout

    def submit(self, *lines, flags="", shell="/bin/bash"):
        script = "\n".join([f"#!{shell}", *lines, ""])
        return int(self(f"sbatch --parsable {flags}", input=script))

    def output(self, *lines, state="COMPLETED|0:0", **options):
        """The lines that a script prints."""
        id = self.submit(*lines, **options)
        assert self.ending(id) == state, self.site.client.job(id).logs()
        return self.read(f"slurm-{id}.out").splitlines()

    def ending(self, id):
        self.site.client.job(id).wait(120)
        return self(f"sacct -PnX -j {id} -o State,ExitCode").strip()

    def read(self, name):
        return (self.folder / name).read_text()

    def await_text(self, name, text, times=1):
        until(lambda: (self.folder / name).exists() and self.read(name).count(text) >= times)
