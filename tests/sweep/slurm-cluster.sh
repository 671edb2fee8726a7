#!/usr/bin/env bash
# Runs a SLURM cluster of one node on loopback, with all its state in the folder $1, until it is killed.
# Needs root, and Debian's slurm-wlm and munge. Clients find it through SLURM_CONF=$1/slurm.conf.
set -euo pipefail
dir=$1 controller_port=$2 node_port=$3
mkdir -p "$dir/state" "$dir/spool"
(umask 077 && head -c 1024 /dev/urandom >"$dir/munge.key")
cat >"$dir/slurm.conf" <<CONF
ClusterName=test
SlurmctldHost=localhost
SlurmctldPort=$controller_port
SlurmdPort=$node_port
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket=$dir/munge.socket,cred_expire=5
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
KillWait=2
ReturnToService=2
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=localhost CPUs=4
PartitionName=main Nodes=localhost Default=YES State=UP
CONF
export SLURM_CONF=$dir/slurm.conf
trap 'kill $(jobs -p); wait' EXIT
munged --foreground --force --key-file="$dir/munge.key" --socket="$dir/munge.socket" \
  --pid-file="$dir/munge.pid" --seed-file="$dir/munge.seed" &
until [ -S "$dir/munge.socket" ]; do sleep 0.1; done
# The daemons listen on their host name's address, so they get a host name of their own.
for daemon in slurmctld slurmd; do
  unshare --uts sh -c "hostname localhost && exec $daemon -D" &
done
wait
