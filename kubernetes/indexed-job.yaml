# A training on two pods, with no operator. docs/kubernetes.md explains it.
# Set the image, the script, and the number of pods in the three places marked NODES.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  # The pods have to find each other before any of them is ready.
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
  completions: 2 # NODES
  parallelism: 2 # NODES
  # rankwarden restarts the ranks itself, so a pod that fails has used all of --max-restarts.
  backoffLimit: 0
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
      # 143 is a stop by SIGTERM, as after `kubectl delete pod`.
      - action: Ignore
        onExitCodes:
          containerName: main
          operator: In
          values: [143]
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      containers:
        - name: main
          image: example.com/train:1
          command: [rankwarden, run]
          args:
            - --nnodes=2 # NODES
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=train-0.train
            - --nproc-per-node=auto
            - --max-restarts=3
            - --on-node-stop=wait
            - --state-copies=2
            - --stop-deadline=60 # The same as terminationGracePeriodSeconds.
            - train.py
          env:
            - name: TORCHELASTIC_HEALTH_CHECK_PORT
              value: "8080"
          livenessProbe:
            httpGet:
              path: /healthz
              port: 8080
            initialDelaySeconds: 30
            timeoutSeconds: 15
            failureThreshold: 6
          # A mistake in the flags leaves no termination message, so the log's end stands in for it.
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - name: shm
              mountPath: /dev/shm
      volumes:
        # The default of 64 MiB is too small for DataLoader workers and NCCL.
        - name: shm
          emptyDir:
            medium: Memory
