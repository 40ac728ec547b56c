# Two pods that train as one world, with no operator. The Service gives pod 0 the name train-0.train.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0  # a pod that comes back alone cannot rejoin the world
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: train
          image: registry.example.org/train:1  # yours, with torch, cpulaunch and train.py
          command: [cpulaunch, --ddp, train.py]
          env:
            - {name: PET_NNODES, value: "2"}  # as completions
            - {name: PET_MASTER_ADDR, value: train-0.train}
          resources:
            limits: {cpu: "8", memory: 16Gi}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}  # DataLoader workers need more than the default 64 MB
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
