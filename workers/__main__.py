"""The embedded worker. Its settings come on standard input, where no other user can read them."""

import json
import sys

from farm.settings import Settings
from farm.system.crashes import as_farm_error, save_tracebacks_in
from farm.system.environment import set_aside_celery_variables
from farm.system.logging import configure_logs, ignore_stderr_failures
from farm.system.temporary import use_as_last_resort

if __name__ == "__main__":
    ignore_stderr_failures()
    set_aside_celery_variables()
    from workers.daemon import serve

    given = json.load(sys.stdin)
    settings = Settings.model_validate(given["settings"])
    settings.hide_credentials()
    configure_logs(settings.log_level or "error", settings.log_format)
    save_tracebacks_in(settings.home)
    use_as_last_resort(settings.home)
    try:
        serve(settings, simulate=given["simulate"], embedded=True)
    except Exception as cause:
        print(f"error: {(error := as_farm_error(cause))}", file=sys.stderr)
        sys.exit(error.exit_code)
