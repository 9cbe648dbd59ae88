- id: envkit-lint
  name: envkit lint
  description: Check job scripts, DeepSpeed and Accelerate configs, and hostfiles
  entry: envkit lint
  language: python
  files: '\.(sbatch|slurm|pbs|lsf|sh)$|(deepspeed|ds_|zero)[^.]*\.json$|accelerate[^.]*\.ya?ml$|(^|/)hostfile$'
