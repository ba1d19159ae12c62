# Adds rankwarden to a training image that has Python 3.10 or later and torch. It has not been built by the tests.
# From the top of a clone:
#   docker build --file kubernetes/Dockerfile --build-arg BASE=YOUR_IMAGE --tag example.com/train:1 .
ARG BASE
FROM ${BASE}

RUN --mount=type=bind,target=/tmp/rankwarden,readwrite python -m pip install --no-cache-dir /tmp/rankwarden

# With no shell around it: SIGTERM goes to the first process only. rankwarden reaps orphans, so it needs no init.
ENTRYPOINT ["rankwarden"]
