# A Beam worker with Trackway. Build it from the project's root; see docs/scaling.md.
# Python and Beam must be the versions that launch the job.
ARG PYTHON_VERSION=3.12
ARG BEAM_VERSION=2.78.0

FROM apache/beam_python${PYTHON_VERSION}_sdk:${BEAM_VERSION} AS beam

# Beam's own image comes with packages that conflict with our pins, so only its launcher is taken.
FROM python:${PYTHON_VERSION}-slim
COPY --from=beam /opt/apache/beam /opt/apache/beam
COPY . /opt/trackway
# Packages that your own reader imports, and s3fs if SOURCE or OUT is in S3.
ARG EXTRA_PACKAGES=""
RUN pip install --no-cache-dir --constraint /opt/trackway/requirements.txt \
    "/opt/trackway[dataflow]" ${EXTRA_PACKAGES}

ENV RUN_PYTHON_SDK_IN_DEFAULT_ENVIRONMENT=1
ENTRYPOINT ["/opt/apache/beam/boot"]
