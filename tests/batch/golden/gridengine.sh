#!/bin/bash -l
#$ -N train
#$ -S /bin/bash
#$ -cwd
#$ -j y
#$ -pe mpi 8
#$ -l h_rt=24:00:00
#$ -l mem_free=196G
#$ -q long
#$ -A lab
#$ -r y
#$ -notify

# Written by cpulaunch batch for Grid Engine.
cd '/home/ada/my project' || exit
export PATH=/opt/env/bin:"$PATH"
exec >>train.log 2>&1

module load python/3.11

# exec lets the scheduler's signals reach cpulaunch.
exec /opt/env/bin/cpulaunch run \
    --ddp=socket --requeue=21 \
    train.py --title 'first try'
