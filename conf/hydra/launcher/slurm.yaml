_target_: ssd_lightning.sweep.slurm.SlurmExecutor
group_size: 16 # the most trainings that share one backbone pass; of those whose backbones train, at most 4 share a loader
jobs: 1 # spread the trainings over at least this many jobs
partition: null
gpus: true # trainer.devices of them on each node; false for none, or a type such as a100
minutes: 240 # a job that reaches this is requeued, and resumes
requeues: 20
cpus: 8 # for each device
memory_gb: null # for each node
setup: [] # shell lines, such as "module load cuda"
sbatch: {} # other options, such as +hydra.launcher.sbatch.account=lab
poll: 10 # seconds between looks at the queue
