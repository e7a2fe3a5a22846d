"""What hosts with conda's Python, or with an older make, lack."""

import os
import subprocess
import sys

from workers.keys.jobserver import MAKE_FLAGS


def test_the_redis_client_needs_no_socket_option_that_condas_python_has_no_name_for():
    script = "import socket; vars(socket).pop('TCP_NOTSENT_LOWAT', None); import farm.system.redis_client"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_make_finds_the_jobserver_by_the_only_name_that_its_version_4_2_knows():
    pipe = os.pipe()
    flags = [word for word in MAKE_FLAGS.format(*pipe).split() if not word.startswith("--jobserver-fds")]
    env = os.environ | {"MAKEFLAGS": " ".join(flags)}
    rules = "all:\n\t+@echo $$MAKEFLAGS\n"
    seen = subprocess.run(
        ["make", "-f", "-"], input=rules, text=True, capture_output=True, env=env, pass_fds=pipe
    )
    assert f"--jobserver-auth={pipe[0]},{pipe[1]}" in seen.stdout and not seen.stderr
    for end in pipe:
        os.close(end)
