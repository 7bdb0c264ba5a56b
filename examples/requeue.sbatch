#!/usr/bin/env bash
# A run that outlives its time limit and pre-emption. From the repository's root:
#   sbatch examples/requeue.sbatch train_rnd.py --env montezuma_revenge --run-dir runs/paper
#SBATCH --job-name=atarilab
#SBATCH --time=24:00:00
#SBATCH --cpus-per-task=16
#SBATCH --mem=32G
#SBATCH --gres=gpu:1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -u

case " $* " in
*" --run-dir"*) ;;
*) set -- "$@" --run-dir "runs/slurm-$SLURM_JOB_ID" ;; # a requeued job keeps its number
esac

"${PYTHON:-python}" "$@" &
trainer=$!
out_of_time=
trap 'out_of_time=1; kill -USR1 $trainer' USR1
trap 'kill -TERM $trainer' TERM # pre-emption, after which SLURM requeues by itself, or scancel

# A trapped signal ends a wait early, so wait until the trainer has truly gone, and then ask for its status.
while kill -0 $trainer 2>/dev/null; do wait $trainer; done
wait $trainer
status=$?
if [ -n "$out_of_time" ] && [ $status = 0 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
