# shellcheck shell=bash
# Sourced by a scheduler's rig: two hosts on this machine, n1 (10.77.0.1) and n2 (10.77.0.2).
#
# They live in network, mount, hostname and process namespaces of their own, so the daemons are out of
# everyone's reach and end with the rig. Both hosts see the same files, as with homes on NFS.
# The rig defines start_scheduler, and calls: run_rig "PROGRAMS IT NEEDS" DIR [COMMAND...]

die() {
    echo "$(basename "$0"): $*" >&2
    exit 1
}

wait_until() {
    local deadline=$((SECONDS + 90))
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || die "gave up waiting for '$*'; the logs are in $RIG"
        sleep 0.2
    done
}

on_n2() {
    nsenter --net="$RIG/n2.net" --uts="$RIG/n2.uts" "$@"
}

# share NAME=VALUE: set a variable here and for the commands that DIR/enter runs.
share() {
    export "${1?}"
    printf 'export %q\n' "$1" >>"$RIG/environment"
}

make_hosts() {
    # torch looks its peers up by their IPv6 form, and warns when that fails.
    printf '%s\n' {,::ffff:}{"127.0.0.1 localhost","10.77.0.1 n1","10.77.0.2 n2"} >"$RIG/hosts"
    mount --bind "$RIG/hosts" /etc/hosts
    touch "$RIG/n2.net" "$RIG/n2.uts"
    unshare --net="$RIG/n2.net" --uts="$RIG/n2.uts" hostname n2
    hostname n1
    ip link add eth0 type veth peer name eth0 netns "$RIG/n2.net"
    ip -batch - <<<$'link set lo up\naddress add 10.77.0.1/24 dev eth0\nlink set eth0 up'
    on_n2 ip -batch - <<<$'link set lo up\naddress add 10.77.0.2/24 dev eth0\nlink set eth0 up'
}

write_enter() {
    cat >"$RIG/enter" <<SCRIPT
#!/bin/bash
. $RIG/environment
exec nsenter --net=/proc/$1/ns/net --uts=/proc/$1/ns/uts --mount=/proc/$1/ns/mnt \\
    --pid=/proc/$1/ns/pid_for_children env --chdir="\$PWD" "\$@"
SCRIPT
    chmod +x "$RIG/enter"
}

run_rig() {
    local programs=$1 program
    shift
    (($#)) || die "usage: $0 DIR [COMMAND...]"
    PATH=$PATH:/usr/sbin:/sbin
    if [[ -z ${RIG_OWNER:-} ]]; then
        ((EUID == 0)) || die "namespaces need root; run it with sudo"
        for program in ip unshare nsenter $programs; do
            command -v "$program" >/dev/null || die "$program is missing; apt-get install iproute2 $PACKAGES"
        done
        RIG_OWNER=$$ exec unshare --net --uts --mount --pid --fork --kill-child --mount-proc "$0" "$@"
    fi
    RIG=$(realpath -m "$1")
    shift
    [[ $RIG =~ ^[A-Za-z0-9_./-]+$ ]] || die "the daemons cannot read the path '$RIG'; use letters and digits"
    mkdir -p "$RIG"
    [[ -z $(ls -A "$RIG") ]] || die "$RIG is not empty; name a new folder"
    make_hosts
    write_enter "$RIG_OWNER"
    unset RIG_OWNER
    start_scheduler >"$RIG/start.log" </dev/null
    # This shell stays as process 1, which reaps what the daemons leave.
    "${@:-bash}"
}
