defaults:
  - task_aligned

beta: 3.0
