#!/bin/bash
# A real Grid Engine cell of two hosts with two slots each, for as long as one command runs.
#
#   sudo scripts/rigs/gridengine.sh DIR [COMMAND...]     COMMAND (default: a shell) runs on n1
#   sudo DIR/enter COMMAND...                            meanwhile, from another terminal
#
# The queue is "main". The parallel environment "spread" deals slots to the hosts in turn.
set -euo pipefail
PACKAGES="gridengine-master gridengine-exec gridengine-client"
. "$(dirname "$0")/two_hosts.sh"

DEFAULTS=/usr/share/gridengine
TOOLS=/usr/lib/gridengine

# changed KEY=VALUE...: standard input, a Grid Engine configuration, with these values.
changed() {
    local pair edits=()
    for pair; do
        edits+=(-e "s|^${pair%%=*}[[:space:]].*|${pair%%=*} ${pair#*=}|")
    done
    sed "${edits[@]}"
}

make_cell() {
    local common=$SGE_ROOT/default/common
    mkdir -p "$common" "$RIG/qmaster" "$RIG/execd" "$RIG/database"
    ln -s /var/lib/gridengine/{bin,lib,util,utilbin} "$SGE_ROOT"
    echo n1 >"$common/act_qmaster"
    changed admin_user=none "spooling_params=$RIG/database" "qmaster_spool_dir=$RIG/qmaster" \
        <$DEFAULTS/default-bootstrap >"$common/bootstrap"
    changed "execd_spool_dir=$RIG/execd" min_uid=0 min_gid=0 mailer=/bin/true login_shells=none \
        load_report_time=00:00:02 <$DEFAULTS/default-configuration >"$RIG/global"
    $TOOLS/spoolinit berkeleydb libspoolb "$RIG/database" init
    $TOOLS/spooldefaults configuration "$RIG/global"
    $TOOLS/spooldefaults complexes $DEFAULTS/util/resources/centry
    $TOOLS/spooldefaults usersets $DEFAULTS/util/resources/usersets
    $TOOLS/spooldefaults managers root
}

make_queue() {
    qconf -ssconf | changed schedule_interval=0:0:1 job_load_adjustments=NONE >"$RIG/scheduling"
    qconf -Msconf "$RIG/scheduling"
    printf '%s\n' "pe_name spread" "slots 4" "user_lists NONE" "xuser_lists NONE" "start_proc_args NONE" \
        "stop_proc_args NONE" 'allocation_rule $round_robin' "control_slaves TRUE" "job_is_first_task TRUE" \
        "urgency_slots min" "accounting_summary FALSE" "qsort_args NONE" >"$RIG/spread"
    qconf -Ap "$RIG/spread"
    qconf -sq | changed qname=main "hostlist=n1 n2" slots=2 pe_list=spread load_thresholds=NONE \
        shell=/bin/bash notify=00:00:10 >"$RIG/main"
    qconf -Aq "$RIG/main"
}

both_hosts_ready() {
    [[ $(qstat -f | awk '/^main@/ && NF == 5' | wc -l) == 2 ]]
}

start_scheduler() {
    share "SGE_ROOT=$RIG/root"
    share SGE_CELL=default
    share SGE_QMASTER_PORT=6444
    share SGE_EXECD_PORT=6445
    make_cell 2>&1
    sge_qmaster
    wait_until qconf -sh
    qconf -ah n2 2>&1
    qconf -as n1,n2 2>&1
    make_queue 2>&1
    sge_execd
    on_n2 sge_execd
    wait_until both_hosts_ready
}

run_rig "sge_qmaster sge_execd qconf" "$@"
