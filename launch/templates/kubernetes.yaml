# A pskv job of four pods, each with a worker and a server. Pod 0 also runs the scheduler.
# Set the image and the command, then:
#
#     openssl rand -hex 32 | kubectl create secret generic pskv-train --from-file=secret=/dev/stdin
#     kubectl apply -f kubernetes.yaml
#
# A headless service gives pod 0 the name pskv-train-0.pskv-train. The pods wait an hour for each
# other to be scheduled and to pull the image: set PSKV_JOIN_TIMEOUT, in seconds, for another limit.
apiVersion: v1
kind: Service
metadata:
  name: pskv-train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: pskv-train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: pskv-train
spec:
  completionMode: Indexed
  # These two and --num-workers below must be equal.
  completions: 4
  parallelism: 4
  # One pod cannot rejoin a job that has failed.
  backoffLimit: 0
  template:
    spec:
      subdomain: pskv-train
      restartPolicy: Never
      containers:
        - name: task
          image: example.com/your-image-with-pskv:latest
          command:
            - pskv-launch
            - --launcher=env
            - --num-workers=4
            - --scheduler-address=pskv-train-0.pskv-train:9091
            - --server-ports=9092
          args: [python, train.py, --kv-store, dist_sync]
          env:
            - name: PSKV_SECRET_FILE
              value: /run/secrets/pskv/secret
          ports:
            - {name: scheduler, containerPort: 9091}
            - {name: server, containerPort: 9092}
          volumeMounts:
            - {name: secret, mountPath: /run/secrets/pskv, readOnly: true}
      volumes:
        - name: secret
          secret:
            secretName: pskv-train
