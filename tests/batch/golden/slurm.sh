#!/bin/bash -l
#SBATCH --job-name=train
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
#SBATCH --time=24:00:00
#SBATCH --mem=196G
#SBATCH --partition=long
#SBATCH --account=lab
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@240

# Written by cpulaunch batch for Slurm.
cd '/home/ada/my project' || exit
export PATH=/opt/env/bin:"$PATH"
exec >>train.log 2>&1

module load python/3.11

# exec lets the scheduler's signals reach cpulaunch.
exec /opt/env/bin/cpulaunch run \
    --ddp=socket --requeue=21 \
    train.py --title 'first try'
