#!/usr/bin/env bash
# Starts a one-node Slurm on loopback, for the cluster test. Needs root, and Debian's slurm-wlm and munge.
set -euo pipefail
sinfo >/dev/null 2>&1 && exit 0
if [ -e /etc/slurm/slurm.conf ] && ! grep -q '^ClusterName=stagecast-test' /etc/slurm/slurm.conf; then
    echo "/etc/slurm/slurm.conf belongs to another cluster, and is left alone." >&2
    exit 1
fi

state=/var/spool/stagecast-slurm
rm -rf "$state"
mkdir -p /etc/slurm "$state"/{controller,node}
# The node claims more than it has, so that the rules' declared memory fits.
cat > /etc/slurm/slurm.conf <<CONFIG
ClusterName=stagecast-test
SlurmctldHost=$(hostname -s)(127.0.0.1)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldLogFile=$state/controller.log
SlurmdLogFile=$state/node.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=4 RealMemory=128000
PartitionName=main Nodes=ALL Default=YES State=UP
CONFIG

install -d -o munge -g munge /run/munge
munge -n >/dev/null 2>&1 || runuser -u munge -- munged --force
slurmctld
slurmd
for _ in $(seq 30); do
    [ "$(sinfo -h -o %T)" = idle ] && exit 0
    sleep 1
done
cat "$state"/*.log >&2
exit 1
