"""`farm worker`: the daemon of a compile host."""

from typing import Any

import click

from farm.cli.common import options
from farm.errors import InputError


@click.command("worker")
@options.words("--soc", "socs", help="The SOCs to compile for. With none, it runs only jobs.")
@click.option("--slots", type=int, metavar="N", help="Steps at once. [the usable cores]")
@click.option("--interactive-slots", type=int, metavar="N", help="Slots that nightly builds may not use.")
@click.option("--toolkit-env", metavar="FILE", help="The toolkit's set_env.sh. [this environment]")
@options.words("--toolkits", commas=",", metavar="GLOB", help="More such scripts, looked for while it runs.")
@click.option("--name", "worker_name", metavar="NAME", help="Its name on the farm. [the host's]")
@click.option("--scratch", metavar="DIR", help="Where sandboxes go. [under FARM_HOME]")
@options.words("--label", "labels", help="Labels that jobs can require.")
@options.words("--devices", metavar="0,1", help="Ids of the devices that jobs can hold. [/dev/davinci*]")
@click.option("--stop-within", type=float, metavar="SECONDS", help="From SIGTERM to the end. [no limit]")
@click.option("--exit-when-idle", type=float, metavar="SECONDS", help="Exit 0 after so long with no work.")
@click.option("--health-port", type=int, metavar="N", help="Answer /live and /ready there, over HTTP.")
@click.option("--simulate", is_flag=True, help="Serve --simulate builds, and no real ones.")
def command(**flags: Any) -> None:
    """Take work from the farm at FARM_REDIS_URL until stopped.

    SIGTERM or Ctrl-C lets what is running finish, or returns it to the queue before --stop-within has
    passed. A second signal returns it at once.

    \b
    Example:
      farm worker --soc ascend910b,ascend950 --toolkit-env /usr/local/Ascend/cann/set_env.sh
      farm worker --soc ascend910b --toolkits '/opt/cann/*/set_env.sh'
    """
    from workers.daemon import serve

    settings = options.settings_from(flags | {"local": False}, log_level="info")
    if settings.redis_url is None:
        raise InputError(
            "A worker needs a farm to join: set FARM_REDIS_URL, as in redis://HOST:6379/0. "
            "To build on this machine alone, `farm submit` needs no worker."
        )
    serve(settings, simulate=flags["simulate"])
