"""Every setting: flags, over `FARM_*` variables, over `farm.toml`."""

import difflib
import os
import re
import shlex
import stat
from collections.abc import Sequence
from itertools import filterfalse
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    Json,
    SecretStr,
    StringConstraints,
)

from farm.cann.socs import short_name
from farm.errors import FarmError
from farm.system import credentials
from farm.system.logging import log
from farm.system.temporary import can_be_written, lasting_folder
from farm.system.text_files import Location, read_toml, validate
from farm.system.user import home_folder, owner, usual_user

Priority = Literal["interactive", "nightly"]
# Where a kernel's tiling keys are compiled, from the most cautious way to the least.
KeyMode = Literal["serial", "host", "farm"]
REDIS_SCHEMES = ("redis://", "rediss://", "unix://")
NPU_LABEL = "npu"
USUAL_STORE_LIMIT = ByteSize(20 << 30)
StoreKind = Literal["folder", "redis", "bucket"]
# It never shows the value, since no rule could find the password in it.
NOT_A_STORE = (
    "looks like a URL, but not one of a store. Write redis://HOST:PORT/DB or s3://BUCKET/PREFIX, with both "
    "slashes. For a folder whose name has a colon or an @, start with / or ./"
)
_LIKE_URL = re.compile(r"[^/]*[:@]|\s*(rediss?|s3|unix)//", re.IGNORECASE)
# `${soc}` is a shell's variable.
_SOC = re.compile(r"(?<!\$)\{soc\}")
LIKE_SOC = re.compile(r"(?<!\$)\{\s*socs?\s*\}", re.IGNORECASE)
# The flags that are not spelled like their settings.
_FLAGS = {"slots": "-j or --slots", "socs": "--soc", "worker_name": "--name", "labels": "--label"}
# Kubernetes sets such variables for each service, as FARM_REDIS_PORT for one named farm-redis.
_SERVICE_ADDRESS = re.compile(r"_(service_host|service_port\w*|port|port_\d+_\w+)$")
_STORES = ("store", "cache_from")
_PATH_LISTS = {"extra_inputs", "cache_from", "toolkits", "sandbox_read", "sandbox_write", "sandbox_hide"}


def _split_commas(value: Any) -> Any:
    """But not within the login of a URL, whose halves would be shown."""
    if not isinstance(value, str):
        return value
    return [word.strip() for word in re.findall(r"(?:://[^/]*@|[^,])+", value) if word.strip()]


def _split_options(value: Any) -> Any:
    """As a shell would, and also at the commas that join other lists."""
    if not isinstance(value, str):
        return value
    return [option for word in shlex.split(value) for option in re.split(r",(?=-[DUG])", word)]


def _arguments(command: Any) -> Any:
    if isinstance(command, str):
        # With -e, a script of several lines cannot fail in the middle and still pass.
        return ["/bin/sh", "-ec", command] if command.strip() else []
    return command


def _runnable(command: list[str]) -> list[str]:
    if not command or not command[0]:
        raise ValueError('it names no program. Write one, as in ["make", "package"], or leave the key out')
    return command


def _per_soc(command: list[str]) -> list[str]:
    if slips := set(LIKE_SOC.findall(" ".join(command))) - {"{soc}"}:
        raise ValueError(f"{min(slips)} would not be replaced. Write {{soc}}")
    return command


def for_soc(command: Sequence[str], soc: str) -> list[str]:
    return [_SOC.sub(soc, word) for word in command]


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _redis_url(url: SecretStr) -> SecretStr:
    if not url.get_secret_value().startswith(REDIS_SCHEMES):
        raise ValueError("must start with redis://, rediss:// or unix://, as in redis://HOST:6379/0")
    return url


def _below_root(path: Path) -> Path:
    if path == path.parent:
        raise ValueError('cannot be the whole host. Name folders, or set isolation = "off"')
    return path


def _user_folder(variable: str, default: str) -> Path | None:
    if os.path.isabs(named := os.environ.get(variable, "")):
        return Path(named, "farm")
    return home / default / "farm" if (home := home_folder()) else None


def _usual_home() -> Path:
    usual = _user_folder("XDG_CACHE_HOME", ".cache")
    if usual and can_be_written(usual):
        return usual
    try:
        return lasting_folder()
    except FarmError as error:
        # Some commands write nothing. The others will name this folder.
        if usual:
            return usual
        raise FarmError(f"This user has no home folder, so set FARM_HOME. {error}") from None


def _place(named: SecretStr) -> SecretStr:
    if is_broken_url(named.get_secret_value()):
        raise ValueError(NOT_A_STORE)
    return named


Place = Annotated[SecretStr, AfterValidator(_place)]
Commas = BeforeValidator(_split_commas)
AnyCase = BeforeValidator(_lower)
AbsolutePath = Annotated[Path, AfterValidator(lambda path: Path(os.path.abspath(os.path.expanduser(path))))]
SandboxPath = Annotated[AbsolutePath, AfterValidator(_below_root)]
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$")]
Seconds = Annotated[float, Field(gt=0, le=30 * 86400)]
Argument = Annotated[str, Field(pattern=r"^[^\x00]*$")]
Command = Annotated[list[Argument], BeforeValidator(_arguments), AfterValidator(_runnable)]
PerSocCommand = Annotated[Command, AfterValidator(_per_soc)]
Probes = dict[Name, Annotated[list[str], Field(min_length=1)]]


class WantedLimit(NamedTuple):
    """What the settings say of the store's size."""

    # None for a bucket with no `bucket_limit`.
    size: int | None
    setting: str
    is_default: bool
    is_shared: bool


class Settings(BaseModel):
    """`docs/reference/settings.md` says what each one does."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    home: AbsolutePath = Field(default_factory=_usual_home)
    redis_url: Annotated[SecretStr, AfterValidator(_redis_url)] | None = None
    store: Place | None = None
    store_limit: ByteSize = USUAL_STORE_LIMIT
    bucket_limit: ByteSize | None = None
    cache_from: Annotated[list[Place], Commas] = []
    log_level: Annotated[Literal["debug", "info", "warning", "error"] | None, AnyCase] = None
    log_format: Annotated[Literal["text", "json"], AnyCase] = "text"

    # Builds
    user: Annotated[str, StringConstraints(pattern=r"^[^\s\x00-\x1f]{1,100}$")] | None = None
    local: bool = False
    local_fallback: bool = False
    profile: str | None = None
    threads: Annotated[int, Field(ge=1)] | None = None
    keep_going: bool = False
    timeout: Seconds = 7200
    priority: Annotated[Priority, AnyCase] = "interactive"
    toolkit: str | None = None
    wait: bool = False
    cmake_args: Annotated[list[Argument], BeforeValidator(_split_options)] = []
    prepare: PerSocCommand | None = None
    prepare_targets: Annotated[list[str], Commas] | None = None
    extra_inputs: Annotated[list[AbsolutePath], Commas] = []
    default_memory: ByteSize = ByteSize(256 << 20)
    tiling_keys: Annotated[KeyMode, AnyCase] = "farm"

    # Workers, the embedded one too
    worker_name: Name | None = None
    socs: Annotated[list[Annotated[Name, AfterValidator(short_name)]], Commas] = []
    slots: Annotated[int, Field(ge=1, le=1024)] | None = None
    interactive_slots: Annotated[int, Field(ge=0)] = 0
    toolkit_env: AbsolutePath | None = None
    toolkits: Annotated[list[AbsolutePath], Commas] = []
    ignore_host_headers: bool = False
    pass_env: Annotated[list[str], Commas] = []
    isolation: Annotated[Literal["auto", "required", "off"], AnyCase] = "auto"
    sandbox_read: Annotated[list[SandboxPath], Commas] = []
    sandbox_write: Annotated[list[SandboxPath], Commas] = []
    sandbox_hide: Annotated[list[SandboxPath], Commas] = []
    scratch: AbsolutePath | None = None
    memory: ByteSize | None = None
    input_cache_limit: ByteSize = ByteSize(4 << 30)
    min_free_disk: ByteSize = ByteSize(256 << 20)
    labels: Annotated[list[Name], Commas] = []
    probes: Probes | Json[Probes] = {NPU_LABEL: ["npu-smi", "info"]}
    devices: Annotated[list[Name], Commas] = []
    device_variable: Name = "ASCEND_RT_VISIBLE_DEVICES"
    celery_events: bool = False
    health_port: Annotated[int, Field(ge=1, le=65535)] | None = None

    # Timeouts, in seconds
    lease: Seconds = 10
    worker_grace: Seconds = 60
    redis_grace: Seconds = 120
    bucket_grace: Seconds = 120
    cache_from_timeout: Seconds = 10
    probation: Seconds = 60
    stop_within: Seconds | None = None
    exit_when_idle: Seconds | None = None

    _files: Sequence[Path] = ()

    @property
    def files(self) -> Sequence[Path]:
        """Each farm.toml that was read. A later one overrides an earlier one."""
        return self._files

    @property
    def owner(self) -> str:
        return owner(self.user)

    @property
    def share_holder(self) -> str:
        """The builds that have the same one divide one share of the farm."""
        return self.user or usual_user()

    def preparing_log(self, name: str) -> Path:
        return self.home / "preparing" / f"{name}.log"

    @property
    def store_place(self) -> str:
        named = self.store or self.redis_url
        return place_of(named.get_secret_value() if named else str(self.home / "store"))

    @property
    def records_place(self) -> str:
        """Running journals, pins and cancel marks are rewritten and polled, which does not suit a bucket."""
        is_bucket = kind_of(self.store_place) == "bucket"
        return (self.model_copy(update={"store": None}) if is_bucket else self).store_place

    @property
    def cache_from_places(self) -> list[str]:
        places = dict.fromkeys(place_of(named.get_secret_value()) for named in self.cache_from)
        return [place for place in places if place != self.store_place]

    @property
    def board_url(self) -> str | None:
        return self.redis_url.get_secret_value() if self.redis_url else None

    @property
    def store_is_shared(self) -> bool:
        return self.store_place != str(self.home / "store")

    @property
    def wanted_limit(self) -> WantedLimit:
        """A limit that suits a disk or a Redis must not empty a company's bucket, so that has its own."""
        setting = "bucket_limit" if kind_of(self.store_place) == "bucket" else "store_limit"
        limit, is_default = getattr(self, setting), setting not in self.model_fields_set
        return WantedLimit(limit, setting, is_default or limit is None, self.store_is_shared)

    def impatient(self) -> "Settings":
        """For connections that wait out no outage."""
        return self.model_copy(update={"redis_grace": 0, "bucket_grace": 0})

    def without_farm(self) -> "Settings":
        """A store that is not in the farm's Redis stays."""
        changes: dict[str, object] = {"redis_url": None}
        if self.board_url and _server_of(self.store_place) == _server_of(self.board_url):
            # A limit that suits the memory of a Redis must not empty the user's own cache.
            changes |= {"store": None, "store_limit": max(self.store_limit, USUAL_STORE_LIMIT)}
        return self.model_copy(update=changes)

    def hide_credentials(self) -> None:
        if "bucket" in map(kind_of, (self.store_place, *self.cache_from_places)):
            credentials.hide()
        credentials.erase_from_proc()

    @property
    def tick(self) -> float:
        """Seconds between renewals of a lease."""
        return min(1.0, self.lease / 5)


def place_of(store: str) -> str:
    """A URL, which may hold a password, or an absolute path."""
    return store if "://" in store else os.path.abspath(os.path.expanduser(store))


def kind_of(place: str) -> StoreKind:
    if place.startswith(REDIS_SCHEMES):
        return "redis"
    return "bucket" if place.startswith("s3://") else "folder"


def _server_of(place: str) -> str:
    """Without the login, the database and the options."""
    return re.sub(r"(/\d*)?(\?.*)?$", "", re.sub(r"//.*@", "//", place))


def is_broken_url(place: str) -> bool:
    return kind_of(place) == "folder" and bool("://" in place or _LIKE_URL.match(place))


def load_settings(near: Path | None = None, **flags: Any) -> Settings:
    """`near` is where to look for `farm.toml` besides the current folder. An absent flag is None or ()."""
    saved = {file: _saved(file) for file in settings_files(near)}
    file_of = {key: file for file, values in saved.items() for key in values}
    variables = _variables()
    given = {key: value for key, value in flags.items() if value not in (None, (), [])}

    def place(location: Location) -> str:
        key = str(location[0])
        if key in given:
            return _FLAGS.get(key, f"--{key.replace('_', '-')}")
        return f"FARM_{key.upper()}" if key in variables else f"{file_of[key]}: {key}"

    in_files = {key: saved[file][key] for key, file in file_of.items()}
    settings = validate(Settings, in_files | variables | given, place)
    settings._files = list(saved)
    settings.hide_credentials()
    return settings.without_farm() if settings.local else settings


def settings_files(near: Path | None) -> list[Path]:
    """The user's own comes first, and the one that is nearest to `near` last."""
    if named := os.environ.get("FARM_CONFIG"):
        return [Path(named).absolute()]
    starts = [start.resolve() for start in (near, Path()) if start]
    # The current folder may be another project's, so it counts only if `near` has no file.
    found = (list(filter(_has_settings, (*reversed(start.parents), start))) for start in starts)
    own = filter(_has_settings, filter(None, [_user_folder("XDG_CONFIG_HOME", ".config")]))
    return [folder / "farm.toml" for folder in dict.fromkeys([*own, *next(filter(None, found), [])])]


def _has_settings(folder: Path) -> bool:
    """Settings can name a script to source, so a stranger's file in a folder such as /tmp does not count."""
    file = folder / "farm.toml"
    if not os.path.isfile(file):
        return False
    return not folder.stat().st_mode & stat.S_IWOTH or file.stat().st_uid in (0, os.getuid())


def _saved(file: Path) -> dict[str, Any]:
    """An empty value counts as none, as in a variable. Taken for a path, it would name the file's folder."""
    values = {key: value for key, value in read_toml(file).items() if value != ""}
    for key in values.keys() & _PATH_LISTS:
        values[key] = _split_commas(values[key])
    return _anchored(values, file.parent)


def _anchored(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Makes the file's relative paths relative to the file, wherever the command is typed."""

    def anchor(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [anchor(key, item) for item in value]
        is_path = (
            isinstance(value, str) and "://" not in value and not (key in _STORES and is_broken_url(value))
        )
        return str(folder / os.path.expanduser(value)) if is_path else value

    paths = values.keys() & {"home", "store", "toolkit_env", "scratch", *_PATH_LISTS}
    return values | {key: anchor(key, values[key]) for key in paths}


def _variables() -> dict[str, str]:
    found = {name[5:].lower(): value for name, value in os.environ.items() if name.startswith("FARM_")}
    # Other programs may use the prefix, so only a near miss is worth a word.
    for key in filterfalse(_SERVICE_ADDRESS.search, found.keys() - Settings.model_fields.keys()):
        for meant in difflib.get_close_matches(key, Settings.model_fields, n=1, cutoff=0.7):
            log.warning("unknown_variable", name=f"FARM_{key.upper()}", did_you_mean=f"FARM_{meant.upper()}")
    return {key: value for key, value in found.items() if value and key in Settings.model_fields}
