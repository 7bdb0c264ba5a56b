#!/usr/bin/env bash
# A run that outlives its time limit and pre-emption. From the repository's root:
#   sbatch examples/requeue.sbatch train_rnd.py --env montezuma_revenge --run-dir runs/paper
#   sbatch --gres=gpu:4 examples/requeue.sbatch torchrun --standalone --nproc-per-node 4 train_rnd.py --config large
#SBATCH --job-name=atarilab
#SBATCH --time=24:00:00
#SBATCH --cpus-per-task=16
#SBATCH --mem=32G
#SBATCH --gres=gpu:1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -u

if [ "${1:-}" = torchrun ]; then
    shift
    set -- -m torch.distributed.run "$@"
fi
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-100} # seconds that torchrun leaves for a save

case " $* " in
*" --run-dir"* | *" --run_dir"* | *" --resume"*) ;;
*) set -- "$@" --run-dir "runs/slurm-$SLURM_JOB_ID" ;; # a requeued job keeps its number
esac

"${PYTHON:-python}" "$@" &
trainer=$!
out_of_time=
# TERM in both cases: torchrun passes that on to its ranks, and dies of USR1.
trap 'out_of_time=1; kill -TERM $trainer' USR1
trap 'kill -TERM $trainer' TERM # pre-emption, after which SLURM requeues by itself, or scancel

# A trapped signal ends a wait early, so wait until the trainer has truly gone, and then ask for its status.
while kill -0 $trainer 2>/dev/null; do wait $trainer; done
wait $trainer
status=$?

# Whatever the status, as torchrun's is never 0 after a signal. A run that fails by itself is not requeued.
if [ -n "$out_of_time" ]; then
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
