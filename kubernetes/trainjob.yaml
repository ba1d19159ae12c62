# The same training for Kubeflow Trainer 2. It has not been run: the tests' cluster has no operator.
# The torch runtime sets PET_NNODES, PET_NODE_RANK, PET_MASTER_ADDR and the rest, which rankwarden reads as torchrun does.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
spec:
  runtimeRef:
    name: torch-distributed
  trainer:
    image: example.com/train:1
    numNodes: 2
    # --on-node-stop=wait also needs a runtime that replaces a single pod; see the Job in indexed-job.yaml.
    command: [rankwarden, run, --max-restarts=3, train.py]
    resourcesPerNode:
      limits:
        nvidia.com/gpu: 8
