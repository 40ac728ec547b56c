#!/bin/bash -l
# flux: --job-name=train
# flux: --nodes=4
# flux: --nslots=4 --cores-per-slot=2
# flux: --time-limit=86400s
# flux: --queue=long
# flux: --setattr=system.bank=lab
# flux: --signal=USR1@300s

# Written by cpulaunch batch for Flux.
cd '/home/ada/my project' || exit
export PATH=/opt/env/bin:"$PATH"
exec >>train.log 2>&1

module load python/3.11

# exec lets the scheduler's signals reach cpulaunch.
exec /opt/env/bin/cpulaunch run \
    --ddp=socket --requeue=21 \
    train.py --title 'first try'
