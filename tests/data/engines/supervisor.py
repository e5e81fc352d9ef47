"""Run a PostgreSQL server until stdin reaches EOF, then stop it and remove its working directory.

Usage: supervisor.py WORKING_DIRECTORY USER COMMAND...  (an empty USER means the current user)

The kernel closes the parent's end of the pipe however the parent exits, including SIGKILL and SIGSEGV.
"""

import select
import shutil
import signal
import subprocess
import sys
import time

POLL_INTERVAL = 0.05


def supervise_server(working_directory, user, *command):
    with subprocess.Popen(
        command, cwd=working_directory, user=user or None, stdin=subprocess.DEVNULL
    ) as server:
        while server.poll() is None:
            if select.select([sys.stdin], [], [], POLL_INTERVAL)[0]:
                # Fast shutdown. Repeated, because the server may not have installed its handler yet.
                server.send_signal(signal.SIGINT)
                time.sleep(POLL_INTERVAL)
    shutil.rmtree(working_directory, ignore_errors=True)


if __name__ == "__main__":
    supervise_server(*sys.argv[1:])
