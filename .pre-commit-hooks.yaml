- id: envkit-lint
  name: envkit lint
  description: Check Slurm scripts, DeepSpeed and Accelerate configs, and hostfiles
  entry: envkit lint
  language: python
  files: '\.(sbatch|slurm|sh)$|(deepspeed|ds_|zero)[^.]*\.json$|accelerate[^.]*\.ya?ml$|(^|/)hostfile$'
