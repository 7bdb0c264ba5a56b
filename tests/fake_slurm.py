"""Stand-ins for sbatch, squeue and scontrol, with their queue in a folder, and a scheduler that runs its tasks."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

LARGEST_ARRAY = 3


def sbatch(queue, *arguments):
    script = Path(arguments[-1])
    text = script.read_text()
    words = [word for line in re.findall(r"(?m)^#SBATCH (.*)", text) for word in shlex.split(line, comments=True)]
    options = {name.removeprefix("--"): value for name, _, value in (word.partition("=") for word in words)}
    last = int(re.fullmatch(r"0-(\d+)(%\d+)?", options["array"])[1])
    if options.get("partition") == "missing" or last >= LARGEST_ARRAY:
        sys.exit("sbatch: error: invalid partition or array")
    array_id = 100 + len(list(queue.glob("*.json")))
    array = {"path": str(script), "text": text, "options": options}
    (queue / f"{array_id}.json").write_text(json.dumps(array))
    for index in range(last + 1):
        (queue / f"{array_id}_{index}.pending").touch()
    print(f"{array_id};cluster" if "--parsable" in arguments else f"Submitted batch job {array_id}")


def squeue(queue, *arguments):
    assert {"--array", "--noheader", "--format=%K %o"} <= set(arguments)
    print("N/A /another/job.sh")
    for path in queue.glob("*.pending"):
        array_id, index = path.stem.split("_")
        print(index, json.loads((queue / f"{array_id}.json").read_text())["path"])


def scontrol(queue, action, subject):
    if (action, subject) == ("show", "config"):
        print(f"MaxArraySize            = {LARGEST_ARRAY}")
        return
    assert action == "requeue"
    array_id, _ = subject.split("_")
    assert "requeue" in json.loads((queue / f"{array_id}.json").read_text())["options"]
    (queue / f"{subject}.pending").touch()


class Cluster:
    """`folder` goes on the PATH. A test starts the tasks, and signals them as SLURM would."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        for name in ("sbatch", "squeue", "scontrol"):
            command = shlex.join([sys.executable, "-S", __file__, name, str(folder)])
            (folder / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (folder / name).chmod(0o755)

    def pending(self):
        return sorted(path.stem for path in self.folder.glob("*.pending"))

    def array(self, array_id):
        return json.loads((self.folder / f"{array_id}.json").read_text())

    def start(self, task_id):
        (self.folder / f"{task_id}.pending").unlink()
        array_id, index = task_id.split("_")
        array = self.array(array_id)
        spooled = self.folder / f"{task_id}.sh"
        spooled.write_text(array["text"])
        spooled.chmod(0o755)
        variables = {
            "SLURM_ARRAY_JOB_ID": array_id,
            "SLURM_ARRAY_TASK_ID": index,
            "SLURM_CPUS_PER_TASK": array["options"]["cpus-per-task"],
        }
        output = re.sub("%(.)", lambda match: {"%": "%", "a": index}[match[1]], array["options"]["output"])
        with Path(output).open("a" if array["options"].get("open-mode") == "append" else "w") as log:
            return subprocess.Popen([spooled], env=os.environ | variables, stdout=log, stderr=subprocess.STDOUT)


if __name__ == "__main__":
    {"sbatch": sbatch, "squeue": squeue, "scontrol": scontrol}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
