#!/bin/bash -l
#BSUB -J "train"
#BSUB -o lsf-%J.out
#BSUB -n 8
#BSUB -R "span[ptile=2]"
#BSUB -W 24:00
#BSUB -R "rusage[mem=196GB]"
#BSUB -q long
#BSUB -P lab
#BSUB -r
#BSUB -Q "99"

# Written by cpulaunch batch for LSF.
cd '/home/ada/my project' || exit
export PATH=/opt/env/bin:"$PATH"
exec >>train.log 2>&1

module load python/3.11

# exec lets the scheduler's signals reach cpulaunch.
exec /opt/env/bin/cpulaunch run \
    --ddp=socket --requeue=21 \
    train.py --title 'first try'
