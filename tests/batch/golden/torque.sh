#!/bin/bash -l
#PBS -N train
#PBS -S /bin/bash
#PBS -j oe
#PBS -l nodes=4:ppn=2
#PBS -l mem=196gb
#PBS -l walltime=24:00:00
#PBS -q long
#PBS -A lab

# Written by cpulaunch batch for Torque.
export CPULAUNCH_JOB_SCRIPT="${BASH_SOURCE[0]}"
cd '/home/ada/my project' || exit
export PATH=/opt/env/bin:"$PATH"
exec >>train.log 2>&1

module load python/3.11

# exec lets the scheduler's signals reach cpulaunch.
exec /opt/env/bin/cpulaunch run \
    --ddp=socket --requeue=21 \
    train.py --title 'first try'
