# Runs a compile unchanged, and adds to its log what only the worker's side can see.
# Arguments: the sandbox, the kernel's files without their suffix, the variables that may be shown, the command.
sandbox=$1 kernel=$2 shown=$3
shift 3

tell() { sed "s/^/farm-doctor $1 /"; }
list() { find "$sandbox" ! -type d -printf '%P %s\n' | sort; }

(
    PATH=/usr/bin:/bin:$PATH
    # In two words, since the worker takes the sandbox's path out of every log.
    echo "${sandbox%/*} ${sandbox##*/}" | tell sandbox
    sed -zr "/^($shown)=/!s/=.*/=***/" /proc/$$/environ | tr '\0' '\n' | tell variable
    list | tell before
)
"$@"
status=$?
(
    PATH=/usr/bin:/bin:$PATH
    printf '\nfarm-doctor status %s\n' $status
    list | tell after
    sha256sum <"$kernel.o" | tell sum
    tell json <"$kernel.json"
) 2>/dev/null
exit $status
