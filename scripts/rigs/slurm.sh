#!/bin/bash
# A real Slurm cluster of two nodes with two CPUs each, for as long as one command runs.
#
#   sudo scripts/rigs/slurm.sh DIR [COMMAND...]     COMMAND (default: a shell) runs on n1
#   sudo DIR/enter COMMAND...                       meanwhile, from another terminal
#
# Jobs in the partition "urgent" preempt those in "main", which Slurm requeues, and in "spot", which it cancels.
set -euo pipefail
PACKAGES="slurmctld slurmd slurm-client munge"
. "$(dirname "$0")/two_hosts.sh"

write_configuration() {
    cat >"$RIG/slurm.conf" <<CONF
ClusterName=rig
SlurmctldHost=n1
SlurmUser=root
AuthInfo=socket=$RIG/munge.socket,cred_expire=5
StateSaveLocation=$RIG/state
SlurmdSpoolDir=$RIG/spool-%n
SlurmctldPidFile=$RIG/slurmctld.pid
SlurmdPidFile=$RIG/slurmd-%n.pid
SlurmctldLogFile=$RIG/slurmctld.log
SlurmdLogFile=$RIG/slurmd-%n.log
MailProg=/bin/true
MpiDefault=none
# With cred_expire above, a requeued job starts again in seconds, not in two minutes.
# Only the backfill scheduler starts heterogeneous jobs.
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
NodeName=n[1-2] Sockets=1 CoresPerSocket=2 ThreadsPerCore=1 RealMemory=4096
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=spot Nodes=ALL PriorityTier=1 PreemptMode=CANCEL
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
CONF
}

both_nodes_idle() {
    [[ $(sinfo --noheader --partition main --format '%D %t') == "2 idle" ]]
}

start_scheduler() {
    write_configuration
    share "SLURM_CONF=$RIG/slurm.conf"
    mkdir "$RIG/state" "$RIG/spool-n1" "$RIG/spool-n2"
    (umask 077 && head -c 128 /dev/urandom >"$RIG/munge.key")
    # --force: munged otherwise objects to a private folder, such as a test's.
    munged --force --socket "$RIG/munge.socket" --key-file "$RIG/munge.key" --pid-file "$RIG/munge.pid" \
        --seed-file "$RIG/munge.seed" --log-file "$RIG/munge.log" 2>&1
    slurmctld -c
    slurmd -N n1
    on_n2 slurmd -N n2
    wait_until both_nodes_idle
}

run_rig "munged slurmctld slurmd sbatch" "$@"
