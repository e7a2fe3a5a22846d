#!/bin/bash
# Sets up a host of the farm. Every command can be run again, and keeps what it is not told to change.
set -euo pipefail
umask 022
export LC_ALL=C

usage() {
    cat <<'END'
Usage, as root:
  setup.sh install [--python PROGRAM] [--wheelhouse DIR]
      Installs or upgrades farm in /opt/farm, from this checkout or, offline, from a wheelhouse.
  setup.sh redis --address IP [--port 6380] [--memory MIB] [--tls on|off]
      Starts Redis and the web page, and writes /etc/farm/join.env for the other hosts.
      The memory is half of the host's, unless it is given. A new farm has TLS, with a certificate of its own.
  setup.sh worker --join FILE --soc A,B [--toolkit-env SCRIPT] [--toolkits 'PATTERN,...']
      Installs bubblewrap, and starts a worker. FILE is a copy of join.env.
      A toolkit's set_env.sh, or a pattern such as /opt/cann/*/set_env.sh, is added to those that it has.
  setup.sh containers --root DIR --address IP [--port 6380] [--memory MIB] [--tls on|off]
      As anybody: writes DIR/etc/farm, with the files for a Redis in a container, and join.env.
  setup.sh image
      For the Dockerfile: installs what the image lacks, farm, and the user farm.

With --root DIR, each writes its files under DIR, adds no user and starts nothing.
END
}

here=$(cd "$(dirname "$0")" && pwd)
root='' python=python3 wheelhouse='' address='' port='' memory='' join='' soc='' toolkit_env='' toolkits=''
tls='' server=''

fail() {
    echo "error: $*" >&2
    exit 2
}

# These values go unquoted into files that systemd, Redis and shells read.
require() { [[ $2 =~ ^($3)$ ]] || fail "$1 must be $4, not '$2'."; }
require_path() { require "$1" "$2" '/[A-Za-z0-9_./+-]*' 'a path without spaces or special characters'; }

on_this_host() { [[ -z $root ]]; }

give_to_farm() { if on_this_host; then chown "$@"; fi; }

# Replaces a file with standard input. A secret is never readable by others, even briefly.
write() {
    local mode=$1 file=$2 draft
    draft=$(mktemp "$file.XXXXXX")
    cat >"$draft"
    give_to_farm root:farm "$draft"
    chmod "$mode" "$draft"
    mv "$draft" "$file"
}

# A third argument is the root under which its reader will see farm's folders.
place() {
    sed -E "s#(/etc|/opt|/var/lib)/farm#${3-$root}&#g; s#/usr/bin/redis-server#$server#" "$here/$1" | write 644 "$2/$1"
}

# The rest of the last line that starts with a prefix, if there is one.
saved() { if [[ -f $1 ]]; then sed -n "s/^$2//p" "$1" | tail -n 1; fi; }

# Sets one line, given as its prefix and its value. Only builtins see the value, so no process shows it.
# Only root can read the file, since jobs run as the user farm.
set_line() {
    local file=$1 prefix=$2 value=$3 others=''
    if [[ -f $file ]]; then others=$(sed "/^$prefix/d" "$file"); fi
    printf '%s\n' ${others:+"$others"} "$prefix$value" | write 600 "$file"
}

prepare_host() {
    if on_this_host; then
        [[ $EUID == 0 ]] || fail "run this as root, or try it with --root DIR."
        [[ -x /opt/farm/bin/farm ]] || fail "farm is not in /opt/farm. Run '$0 install' first."
        getent passwd farm >/dev/null ||
            useradd --system --user-group --home-dir /var/lib/farm --shell /usr/sbin/nologin farm
        command -v setpriv >/dev/null || fail "there is no setpriv. Install util-linux 2.31 or later."
        (cd / && setpriv --reuid=farm --regid=farm --init-groups /opt/farm/bin/farm --version >/dev/null) ||
            fail "the user farm cannot run /opt/farm/bin/farm. Install with a --python that all users can read."
    fi
    mkdir -p "$etc" "$units" "$root/var/lib/farm"
    give_to_farm farm:farm "$root/var/lib/farm"
    [[ -n $(saved "$settings" FARM_HOME=) ]] || set_line "$settings" FARM_HOME= "$root/var/lib/farm"
    on_this_host || [[ -n $(saved "$settings" FARM_SANDBOX_HIDE=) ]] ||
        set_line "$settings" FARM_SANDBOX_HIDE= "$etc,$root/var/lib/farm-redis"
    chmod 600 "$etc"/*.env
}

# Copies a join file's settings into this host's, whichever editor saved it.
adopt() {
    local line
    while IFS= read -r line || [[ -n $line ]]; do
        if [[ $line =~ ^[^A-Z#]*(FARM_[A-Z_]+=)([^[:space:]]*) ]]; then
            set_line "$settings" "${BASH_REMATCH[1]}" "${BASH_REMATCH[2]}"
        fi
    done <"$1"
}

start() {
    local unit
    for unit in "$@"; do place "$unit" "$units"; done
    if on_this_host && [[ -d /run/systemd/system ]]; then
        systemctl daemon-reload
        systemctl enable --now "$@"
        echo "Running: $*. One that ran before takes new settings at 'systemctl restart'."
    else
        echo "Installed in $units, and not started: $*."
    fi
}

install_farm() {
    local venv=$root/opt/farm source=("$here/..")
    if [[ -n $wheelhouse ]]; then
        source=("$wheelhouse"/cann_farm-*.whl)
        [[ -f ${source[0]} ]] || fail "$wheelhouse is not a wheelhouse. Make one with deploy/wheelhouse.py."
        source+=(--no-index --find-links "$wheelhouse" --force-reinstall)
    else
        [[ -f $here/../pyproject.toml ]] || fail "$here is not in a checkout, so pass --wheelhouse DIR."
    fi
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
        fail "$python is not Python 3.10 or later. Name one with --python."
    [[ -x $venv/bin/pip ]] || "$python" -m venv "$venv"
    "$venv/bin/pip" install --quiet "${source[@]}"
    install -m 755 "$here/farm-admin" "$venv/bin"
    "$venv/bin/farm" --version
}

# The first on that search path that is new enough.
find_server() {
    local path
    while read -r path; do
        [[ $("$path" --version 2>&1) =~ \ v=([6-9]|[1-9][0-9])\. ]] && echo "$path" && return
    done < <(PATH=$1 type -aP redis-server valkey-server)
    return 1
}

# Takes what is not given from the last run, and checks all of it.
read_redis_options() {
    local own=$etc/redis-host.conf
    last_address=$(saved "$own" 'bind ')
    : "${address:=$last_address}" "${port:=$(saved "$own" 'tls-port ')}" "${port:=$(saved "$own" 'port ')}"
    : "${port:=6380}" "${memory:=$(saved "$own" 'maxmemory ' | sed 's/mb$//')}"
    : "${memory:=$(awk '/^MemTotal/ { print int($2 / 2048) }' /proc/meminfo)}"
    require --address "$address" '[A-Za-z0-9.-]+' 'the IPv4 address or name by which others reach this host'
    require --port "$port" '[1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}' 'a number from 1 to 64999'
    require --memory "$memory" '[1-9][0-9]{1,7}' 'a number of MiB, from 10 up'
    require --tls "$tls" '(on|off)?' 'on or off'
    # A change would cut off every host that has the old join.env, so only --tls makes one.
    if [[ -z $tls && -f $own ]]; then
        case $(saved "$own" 'tls-cert-file ') in
        '') tls=off ;;
        */etc/farm/generated.crt) tls=on ;;
        *) tls=own_certificate ;;
        esac
    fi
    : "${tls:=on}"
    drafts=$(mktemp -d)
    trap 'rm -rf "$drafts"' EXIT
    if [[ $tls == on ]]; then draft_certificate; fi
}

# It signs itself, and so is also all that clients have to trust. It is kept for as long as the address is.
draft_certificate() {
    local kind=DNS
    if [[ $address == "$last_address" && -f $etc/generated.crt && -f $etc/generated.key ]]; then
        cp "$etc/generated.crt" "$etc/generated.key" "$drafts"
        return
    fi
    command -v openssl >/dev/null || fail "there is no openssl, which makes the certificate. Install it."
    if [[ $address =~ ^[0-9.]+$ ]]; then kind=IP; fi
    printf '%s\n' '[req]' prompt=no distinguished_name=name x509_extensions=uses '[name]' CN=farm '[uses]' \
        "subjectAltName=$kind:$address" subjectKeyIdentifier=hash basicConstraints=critical,CA:TRUE,pathlen:0 \
        keyUsage=critical,digitalSignature,keyCertSign extendedKeyUsage=serverAuth >"$drafts/request"
    { openssl ecparam -name prime256v1 -genkey -noout -out "$drafts/generated.key" &&
        openssl req -new -x509 -sha256 -days 36500 -config "$drafts/request" -key "$drafts/generated.key" \
            -out "$drafts/generated.crt"; } 2>"$drafts/log" ||
        fail "openssl made no certificate for $address: $(tail -n 3 "$drafts/log")"
}

# Says whether the server starts with these options. It listens on no port.
server_starts() {
    local process
    : >"$drafts/log"
    "$server" --port 0 --unixsocket "$drafts/socket" --dir "$drafts" --save '' "$@" >>"$drafts/log" 2>&1 &
    process=$!
    for _ in {1..600}; do
        if grep -qi 'ready to accept' "$drafts/log" || ! kill -0 "$process" 2>/dev/null; then break; fi
        sleep 0.05
    done
    kill -KILL "$process" 2>/dev/null || :
    wait "$process" 2>/dev/null || :
    grep -qi 'ready to accept' "$drafts/log"
}

check_server() {
    server=$(find_server /usr/bin || find_server "$PATH") ||
        fail "there is no redis-server or valkey-server of version 6.0 or later." \
            "Run 'apt-get install redis-server' or 'dnf install redis' (redis6 on openEuler 22.03)."
    require_path "The path of the Redis server" "$server"
    ! on_this_host || [[ ! $server =~ ^/(root|home|tmp)/ ]] ||
        fail "$server lies where the service cannot see it. Install it in /usr or /opt."
    server_starts || fail "$server does not start on this host. Fix that, or use another host. It says:" \
        "$(tail -n 3 "$drafts/log")"
    [[ $tls != on ]] || server_starts --tls-replication yes --tls-cert-file "$drafts/generated.crt" \
        --tls-key-file "$drafts/generated.key" --tls-ca-cert-file "$drafts/generated.crt" ||
        fail "$server was built without TLS. Install one that has it, or pass --tls off."
}

# The argument is the root under which Redis will see /etc/farm.
write_redis_files() {
    local seen=$1/etc/farm own=$etc/redis-host.conf shared=$etc/join.env host=$address url password='' digest
    url=$(saved "$shared" FARM_REDIS_URL=)
    if [[ $url =~ ://farm:([^@]+)@ ]]; then password=${BASH_REMATCH[1]}; fi
    : "${password:=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')}"
    digest=$(printf %s "$password" | sha256sum | cut -d ' ' -f 1)
    # The default user is off but keeps its rights, since Redis replays its append-only file as that user.
    sed "s/PASSWORD_SHA256/$digest/" "$here/redis.acl" | write 644 "$etc/redis.acl"
    place redis.conf "$etc" "$1"
    write 755 "$etc/start-redis" <"$here/start-redis"
    case $tls in
    on)
        rm -f "$etc/generated.crt"
        write 640 "$etc/generated.key" <"$drafts/generated.key"
        write 644 "$etc/generated.crt" <"$drafts/generated.crt"
        set_line "$own" 'tls-cert-file ' "$seen/generated.crt"
        set_line "$own" 'tls-key-file ' "$seen/generated.key"
        set_line "$own" 'tls-auth-clients ' no
        # With the certificate in it, the URL is all that a host needs.
        url="rediss://farm:$password@$address:$port/0?ssl_ca_data="
        url+=$(sed 's/+/%2B/g; s/=/%3D/g; s#/#%2F#g; s/ /%20/g; s/$/%0A/' "$etc/generated.crt" | tr -d '\n')
        ;;
    off)
        if [[ -f $own ]]; then sed -i '/^tls-/d' "$own"; fi
        url="redis://farm:$password@$address:$port/0"
        echo "warning: the password and all sources cross the network in the clear. To encrypt them," \
            "run this again with --tls on, and give every host the new join.env." >&2
        ;;
    *)
        : "${url:=rediss://farm:$password@$address:$port/0}"
        # The URL may have the certificate's name for that address.
        if [[ $url =~ ^([^@]*@)([^:/]*):[0-9]+(/.*)$ ]]; then
            if [[ $address == "$last_address" ]]; then host=${BASH_REMATCH[2]}; fi
            url=${BASH_REMATCH[1]}$host:$port${BASH_REMATCH[3]}
        fi
        ;;
    esac
    if [[ $tls == off ]]; then
        set_line "$own" 'port ' "$port"
    else
        set_line "$own" 'tls-port ' "$port"
        set_line "$own" 'port ' 0
    fi
    set_line "$own" 'bind ' "$address"
    set_line "$own" 'maxmemory ' "${memory}mb"
    chmod 644 "$own"
    set_line "$shared" FARM_REDIS_URL= "$url"
    set_line "$shared" FARM_STORE_LIMIT= "$((memory / 2))MiB"
}

set_up_redis() {
    read_redis_options
    check_server
    prepare_host
    mkdir -p "$root/var/lib/farm-redis"
    chmod 700 "$root/var/lib/farm-redis"
    give_to_farm farm:farm "$root/var/lib/farm-redis"
    write_redis_files "$root"
    adopt "$etc/join.env"
    start farm-redis.service farm-web.service
    echo "Copy $etc/join.env to each worker and submitter. It holds the password."
}

set_up_containers() {
    if on_this_host; then fail "--root must name a folder for the files."; fi
    read_redis_options
    mkdir -p "$etc"
    write_redis_files ''
    echo "Mount $etc as Redis's /etc/farm, and give join.env to each worker and submitter. It holds the password."
}

# The arguments are the packages' names on Debian, and on Fedora or openEuler.
install_packages() {
    local debian fedora
    read -ra debian <<<"$1"
    read -ra fedora <<<"$2"
    if command -v apt-get >/dev/null; then
        apt-get update -qq &&
            DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${debian[@]}"
    else
        "$(command -v dnf || echo yum)" install -y "${fedora[@]}"
    fi
}

# Without it, or if the host forbids namespaces, steps run in plain folders. `farm doctor` then says so.
install_bubblewrap() {
    command -v bwrap >/dev/null || install_packages bubblewrap bubblewrap ||
        echo "warning: bubblewrap was not installed, so steps will not be isolated. Install it by hand." >&2
}

# A CANN image has make and a Python of its own, which the compiler needs to stay first on PATH.
set_up_image() {
    command -v make >/dev/null || install_packages make make
    "$python" -c 'import ensurepip' 2>/dev/null || install_packages 'python3 python3-venv' 'python3 python3-pip'
    install_bubblewrap
    PIP_NO_CACHE_DIR=1 install_farm
    # A fixed number, which Kubernetes needs. Some images have no useradd.
    mkdir -p "$root/etc"
    echo 'farm:x:10001:10001::/var/lib/farm:/sbin/nologin' >>"$root/etc/passwd"
    echo 'farm:x:10001:' >>"$root/etc/group"
    mkdir -p "$root/var/lib/farm"
    give_to_farm 10001:10001 "$root/var/lib/farm"
}

# Ascend's driver gives its devices to a group of its own, usually HwHiAiUser.
join_device_groups() {
    local group
    for group in HwHiAiUser $(stat -c %G /dev/davinci* 2>/dev/null | sort -u); do
        if [[ $group != root ]] && getent group "$group" >/dev/null; then usermod --append --groups "$group" farm; fi
    done
}

set_up_worker() {
    local first listed added path='/[A-Za-z0-9_./+*?-]*'
    soc=${soc:-$(saved "$settings" FARM_SOCS=)}
    first=$(saved "$settings" FARM_TOOLKIT_ENV=) listed=$(saved "$settings" FARM_TOOLKITS=)
    require --soc "$soc" '[A-Za-z0-9_]+(,[A-Za-z0-9_]+)*' 'SOCs joined by commas, such as ascend910b'
    require --toolkits "$toolkits" "($path(,$path)*)?" 'absolute paths or patterns joined by commas, without spaces'
    # A worker does not start with a first toolkit that has gone.
    [[ -f $first ]] || first=''
    if [[ -n $toolkit_env || -z $first$listed$toolkits ]]; then
        [[ -f $toolkit_env ]] || fail "--toolkit-env must name the toolkit's set_env.sh, not '$toolkit_env'."
        toolkit_env=$(realpath --no-symlinks "$toolkit_env")
        require_path --toolkit-env "$toolkit_env"
    fi
    : "${first:=$toolkit_env}"
    while read -r added; do
        [[ -z $added || ,$first,$listed, == *,"$added",* ]] || listed+=${listed:+,}$added
    done < <(tr , '\n' <<<"$toolkit_env,$toolkits")
    grep -qs '^[^#]*FARM_REDIS_URL=' "${join:-$settings}" ||
        fail "--join must name a copy of the Redis host's /etc/farm/join.env, not '$join'."
    prepare_host
    if on_this_host; then
        install_bubblewrap
        join_device_groups
    fi
    if [[ -n $join ]]; then adopt "$join"; fi
    set_line "$settings" FARM_SOCS= "$soc"
    set_line "$settings" FARM_TOOLKIT_ENV= "$first"
    set_line "$settings" FARM_TOOLKITS= "$listed"
    start farm-worker.service
}

case ${1:-} in
install) action=install_farm flags='python|wheelhouse' ;;
redis) action=set_up_redis flags='address|port|memory|tls' ;;
containers) action=set_up_containers flags='address|port|memory|tls' ;;
image) action=set_up_image flags='python|wheelhouse' ;;
worker) action=set_up_worker flags='join|soc|toolkit-env|toolkits' ;;
-h | --help) usage && exit ;;
*) usage >&2 && exit 2 ;;
esac
shift
while (($#)); do
    case $1 in
    -h | --help) usage && exit ;;
    --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" ;;
    esac
    [[ $1 =~ ^--(root|$flags)$ ]] || fail "unknown flag $1. See $0 --help."
    [[ -n ${2:-} ]] || fail "$1 needs a value."
    printf -v "${BASH_REMATCH[1]/-/_}" %s "$2"
    shift 2
done
if [[ -n $root ]]; then
    root=$(realpath --canonicalize-missing "$root")
    require_path --root "$root"
fi
etc=$root/etc/farm units=$root/etc/systemd/system settings=$root/etc/farm/farm.env
$action
