# Two pods that train as one world, under Kubeflow Trainer. It tells each pod its place in PET_* variables.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
spec:
  runtimeRef:
    name: torch-distributed
  trainer:
    image: registry.example.org/train:1  # yours, with torch, cpulaunch and train.py
    command: [cpulaunch, --ddp, train.py]
    numNodes: 2
    resourcesPerNode:
      limits: {cpu: "8", memory: 16Gi}
