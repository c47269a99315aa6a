# A job for Kubeflow Trainer. Its torch runtime describes the nodes in PET_* variables, which
# `stagewire run` reads as torchrun does. Make the Secret as docs/kubernetes.md says, and put in the
# image that you built from the Dockerfile.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: gpt
spec:
  runtimeRef:
    name: torch-distributed
  trainer:
    image: registry.example.com/stagewire:latest
    command: [stagewire, run, --max-restarts=3, examples/train_gpt.py]
    numNodes: 2
    numProcPerNode: 1
    env:
      - name: STAGEWIRE_SECRET
        valueFrom:
          secretKeyRef: {name: stagewire, key: secret}
    resourcesPerNode:
      requests: {cpu: "2", memory: 4Gi}
